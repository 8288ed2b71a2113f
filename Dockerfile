# Any image with Python 3.11 or later, its venv module, a shell and sed.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# pip and the build backend live in /tools, which stays behind. The backend comes from the lock too.
COPY requirements/ requirements/
RUN python3 -m venv /tools \
 && python3 -m venv --without-pip /opt/spot-handler \
 && sed -nE '/^(hatchling|packaging|pathspec|pluggy|tomlkit|trove-classifiers)==/,/[^\\]$/p' \
      requirements/dev.txt > backend.txt \
 && /tools/bin/pip install --require-hashes --only-binary :all: --no-compile -r backend.txt \
 && /tools/bin/pip --python /opt/spot-handler/bin/python \
      install --require-hashes --only-binary :all: --no-deps -r requirements/runtime.txt

COPY pyproject.toml README.md ./
COPY handler/ handler/
RUN /tools/bin/hatchling build --target wheel \
 && /tools/bin/pip --python /opt/spot-handler/bin/python install --no-deps --no-index dist/*.whl

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="spot-handler" \
      org.opencontainers.image.description="Drains Kubernetes nodes before AWS takes their machines away"
COPY --from=build /opt/spot-handler /opt/spot-handler
ENV PATH=/opt/spot-handler/bin:$PATH PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 9092
ENTRYPOINT ["spot-handler"]
CMD ["run"]
