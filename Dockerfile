# docker build -t tensorkeep .
# docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/data" tensorkeep average RUN --best 5 -o model.safetensors
FROM python:3.12-slim-bookworm AS build
COPY . /source
RUN apt-get update && xargs -a /source/cmake/debian-packages.txt apt-get install -y --no-install-recommends
RUN pip wheel --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir --no-index /wheels/*.whl
WORKDIR /data
ENTRYPOINT ["tensorkeep"]
