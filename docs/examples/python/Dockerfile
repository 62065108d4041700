# A Python server whose imports are done before any sandbox starts.
#
#   kiln template build python-server docs/examples/python --autostart
FROM base
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3-flask python3-numpy \
 && rm -rf /var/lib/apt/lists/*
USER user
COPY server.py ./
EXPOSE 8000
# The check makes a real request, so what a first request loads is in the snapshot too.
HEALTHCHECK CMD curl -fs 'localhost:8000/fit?y=1,2'
CMD ["flask", "--app", "server", "run", "--port", "8000"]
