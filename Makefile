PYTHON ?= python3
BIN := .venv/bin
# Each worker has one core, on which NumPy's idle threads would spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: install bytecode demo test test-slow test-readme test-full-size lint docs

install: .venv/.installed

.venv/.installed: setup.py constraints.txt
	@$(PYTHON) scripts/check_platform.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,edge,heic,parquet,s3]'
	touch $@

# What the code in docs/runtimes.md needs, and nothing of this package. Later releases of MediaPipe
# report their use to Google. This one's own requirements add JAX, and an OpenCV that needs a screen.
.venv-runtimes/.installed: constraints.txt
	$(PYTHON) -m venv .venv-runtimes
	.venv-runtimes/bin/python -m pip install --quiet --no-compile \
		$$(grep -E '^(absl-py|ai-edge-litert|attrs|matplotlib|onnxruntime|pillow)==' constraints.txt) \
		opencv-python-headless==4.14.0.94 protobuf==4.25.9
	.venv-runtimes/bin/python -m pip install --quiet --no-compile --no-deps mediapipe==0.10.21
	touch $@

demo: install
	$(BIN)/python -m estimator_cls.train --gpu 0

# The tests start many interpreters. Under PYTHONDONTWRITEBYTECODE each would compile the package.
bytecode: install
	$(BIN)/python -m compileall -q estimator_cls config hooks exporters

test: bytecode
	$(PYTEST) -m 'not slow and not readme and not full_size'

test-slow: bytecode
	$(PYTEST) -m 'slow and not full_size'

test-readme: bytecode .venv-runtimes/.installed
	$(PYTEST) -m readme

test-full-size: bytecode
	$(PYTEST) -m full_size

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p estimator_cls
	$(BIN)/lint-imports --no-logo
	$(BIN)/mkdocs build

docs: install
	$(BIN)/python scripts/reference.py docs
	$(BIN)/mkdocs build
