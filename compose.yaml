# Trains in one container, gates the result in a second, and serves what the gate has pushed.
#   docker compose up --build                                   the demo
#   DATA=./photos TRAIN_FLAGS="--network resnet18" docker compose up --build
#   DATA=./photos GATE_FLAGS="--min_metric accuracy=0.9" docker compose up --build
services:
  train:
    build:
      context: .
      target: train
    command: --model_dir /runs/current ${DATA:+--data /data} ${TRAIN_FLAGS:-}
    volumes:
      - runs:/runs
      - cache:/home/trainer/.cache
      - type: bind
        source: ${DATA:-./deploy/empty}
        target: /data
        read_only: true

  gate:
    build:
      context: .
      target: train
    entrypoint: [python, -m, estimator_cls.validate]
    command: --model /runs/current --push_to /runs/served ${GATE_FLAGS:-}
    depends_on:
      train:
        condition: service_completed_successfully
    volumes:
      - runs:/runs
      - cache:/home/trainer/.cache

  serve:
    build:
      context: .
      target: serve
    # Created after the trainer, so that the new volume belongs to that one's user. It does not
    # wait for the gate, so that the last model that passed is served while a new one is refused.
    depends_on:
      - train
    restart: on-failure
    # The server has no authentication, so only this machine can reach it.
    ports:
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - runs:/runs:ro
      - ./deploy/compose.models.config:/etc/tf-serving/models.config:ro

volumes:
  runs:
  cache:
