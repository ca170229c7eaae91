# The default target serves exports with TensorFlow Serving; `--target train` runs the trainer.
# docs/serving.md#the-container has the commands.

# A tag of tensorflow/serving. Add -gpu for the GPU build, as in 2.20.0-gpu.
ARG TF_SERVING_VERSION=2.20.0


FROM python:3.11-slim-bookworm AS train

WORKDIR /src
COPY setup.py pyproject.toml constraints.txt ./
COPY scripts/check_platform.py scripts/
COPY config config
COPY hooks hooks
COPY exporters exporters
COPY estimator_cls estimator_cls
# A new volume takes its owner from the folder that it is mounted on.
RUN pip install --no-cache-dir -c constraints.txt '.[cuda,gcs,heic,parquet,s3]' \
    && useradd --uid 1000 --create-home trainer \
    && install -d -o trainer -g trainer /runs /home/trainer/.cache

# GKE mounts the driver here, and tells no container so.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH

USER 1000:1000
# The default --model_dir is runs/<name>, which is then in /runs.
WORKDIR /
ENTRYPOINT ["python", "-m", "estimator_cls.train"]


FROM tensorflow/serving:${TF_SERVING_VERSION} AS serve

# An exporter's folder to bake in, such as runs/flowers/export/best.
# Without one, mount such a folder on /models/model.
ARG EXPORT_DIR=deploy/empty

COPY --chown=65532:65532 deploy/config /etc/tf-serving
COPY --chown=65532:65532 deploy/healthcheck.sh /usr/local/bin/healthcheck.sh
COPY --chown=65532:65532 ${EXPORT_DIR} /models/model

# On a GPU, TF32 would move the answers from those that were verified.
ENV NVIDIA_TF32_OVERRIDE=0

USER 65532:65532
EXPOSE 8500 8501
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["bash", "/usr/local/bin/healthcheck.sh"]
# The base image's entry point would leave bash as PID 1. Arguments to `docker run` are added to
# these flags, and of two with one name the later wins. The server stops if it has a parameters
# file and no batching, so `--enable_batching=false` needs `--batching_parameters_file=` beside it.
ENTRYPOINT ["/usr/bin/tensorflow_model_server", \
    "--port=8500", \
    "--rest_api_port=8501", \
    "--model_config_file=/etc/tf-serving/models.config", \
    "--enable_batching", \
    "--batching_parameters_file=/etc/tf-serving/limits.config", \
    "--monitoring_config_file=/etc/tf-serving/monitoring.config"]
