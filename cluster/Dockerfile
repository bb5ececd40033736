# From the root of the checkout: docker build -f cluster/Dockerfile -t dist-logreg .
FROM python:3.14-slim
COPY pyproject.toml README.md /opt/dist-logreg/
COPY dist_logreg /opt/dist-logreg/dist_logreg
RUN pip install --no-cache-dir /opt/dist-logreg
COPY cluster/*.sh cluster/dask.yaml /opt/cluster/
# The package's own directory is not writable by the user that runs it.
ENV PATH=/opt/cluster:$PATH NUMBA_CACHE_DIR=/tmp/numba
USER nobody
WORKDIR /tmp
