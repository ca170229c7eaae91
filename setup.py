import runpy

from setuptools import find_packages, setup

# Without this, pip would only report that some dependency has no matching version.
runpy.run_path("scripts/check_platform.py", run_name="__main__")

# These live at the top level but install inside the package, where a user's own
# config.py cannot shadow them. Symlinks give the checkout the same import paths.
MAPPED = {f"estimator_cls.{name}": name for name in ("config", "hooks", "exporters")}
DATA = ("*.html", "*.css", "*.js", "*.json", "*.gz")

setup(
    name="estimator-cls",
    version="0.1.0",
    description="From labelled images to a verified TensorFlow Serving model in one command",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    packages=sorted({*find_packages(include=["estimator_cls*"]), *MAPPED}),
    package_dir={"estimator_cls": "estimator_cls", **MAPPED},
    package_data={"": ["py.typed", *DATA, *(f"*/{pattern}" for pattern in DATA)]},
    install_requires=[
        "absl-py>=2.1",
        "aiohttp>=3.10",
        "easydict>=1.13",
        "filelock>=3.16",
        "flatbuffers>=24.3",
        "fsspec>=2025.3",
        "google-crc32c>=1.6",
        "grpcio>=1.66",
        "h5py>=3.11",
        "huggingface_hub>=0.26",
        "imagecodecs>=2025.3.30",
        "Jinja2>=3.1",
        "joblib>=1.4",
        "keras>=3.15,<3.16",  # keras-hub 0.32 fails to import with Keras 3.16.
        "keras-hub>=0.32,<0.33",
        "matplotlib>=3.9",
        "numpy>=2.2",
        "openpyxl>=3.1",
        "Pillow>=11.3",
        "platformdirs>=4.3",
        "prometheus-client>=0.21",
        "protobuf>=5.28",
        "pydantic>=2.9,<3",
        "PyYAML>=6.0",
        "rich>=13.9",
        "safetensors>=0.4",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "tensorboard>=2.20",
        "tensorflow>=2.22,<2.23",
        "tensorflow-serving-api>=2.20",
        "tifffile>=2025.5.10",
        "urllib3>=2.0",
    ],
    extras_require={
        # cuDNN 9.11 dropped the V100, P100 and GTX 10 series, which TensorFlow still has code for.
        "cuda": ["tensorflow[and-cuda]", "nvidia-cudnn-cu12>=9.10.2.21,<9.11"],
        "edge": ["ai-edge-litert>=2.0", "onnx>=1.17", "onnxruntime>=1.20", "tf2onnx>=1.17"],
        "heic": ["pillow-heif>=1.0"],
        "s3": ["s3fs>=2025.3"],
        "gcs": ["gcsfs>=2025.3"],
        "azure": ["adlfs>=2024.12"],
        "parquet": ["pyarrow>=17"],
        "dev": [
            "alembic",  # It and SQLAlchemy give mlflow-skinny a local store.
            "build",
            "datasets",
            "flask",
            "flask-cors",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mkdocs",
            "mlflow-skinny",
            "moto[s3]",
            "mypy",
            "nbclient",
            "pandas",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "SQLAlchemy",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["estimator-cls = estimator_cls.__main__:main"]},
)
