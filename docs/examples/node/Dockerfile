# A web server that is already listening when a sandbox starts.
#
#   kiln template build node-server docs/examples/node --autostart
FROM base
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends nodejs \
 && rm -rf /var/lib/apt/lists/*
USER user
COPY server.js ./
EXPOSE 3000
HEALTHCHECK CMD curl -fs localhost:3000/health
CMD ["node", "server.js"]
