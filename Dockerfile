FROM python:3.11-slim-bookworm

# LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 orthostream \
    && install -d -o orthostream /data /var/cache/orthostream

WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY core core
COPY app app
RUN pip install --no-cache-dir --constraint requirements.lock .

USER 10001
WORKDIR /data
ENV NUMBA_CACHE_DIR=/var/cache/orthostream \
    ORTHOSTREAM_HOST=0.0.0.0 \
    ORTHOSTREAM_DATA_DIR=/data \
    PYTHONUNBUFFERED=1

# Compile now rather than at every start. On another kind of processor, numba compiles once more.
RUN python -c "from orthostream.stream import warm_up; warm_up()" \
    && python -c "from orthostream.sources.projection import warm_up; warm_up()"

# Under --read-only this stays writable, and Docker fills it with what was just compiled.
VOLUME /var/cache/orthostream

EXPOSE 8000
ENTRYPOINT ["orthostream"]
CMD ["serve"]
