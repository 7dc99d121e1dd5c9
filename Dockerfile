# Untested as an image. docs/serving.md says how to run it.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY . /source
RUN python -m venv /opt/stillshape && /opt/stillshape/bin/pip install --no-cache-dir '/source[server]'

FROM python:3.12-slim
COPY --from=build /opt/stillshape /opt/stillshape
RUN useradd --system stillshape && install --directory --owner stillshape /cache
USER stillshape
ENV PATH=/opt/stillshape/bin:$PATH STILLSHAPE_CACHE=/cache/stillshape HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["stillshape", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
