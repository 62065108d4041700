# Docker inside a sandbox, with its daemon already running.
#
#   kiln template build dockerd docs/examples/docker --autostart --memory 1G
FROM base
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends docker.io docker-cli \
 && rm -rf /var/lib/apt/lists/* \
 && usermod --append --groups docker user
USER user
HEALTHCHECK CMD docker version
CMD ["sudo", "dockerd"]
