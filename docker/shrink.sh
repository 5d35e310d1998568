#!/bin/sh
# Removes what the server never loads from the image's packages. Run it in site-packages.
set -eu

rm -r torch/include torch/test pyarrow/include ray/jars ray/dashboard/client
find torch/bin -type f ! -name torch_shm_manager -delete
find networkx numpy pandas pyarrow scipy sympy -type d -name tests -prune -exec rm -r {} +
find . -type f -regex '.*\.\(pyi\|pyx\|pxd\|pxi\|h\)' -delete
# Arrow's RPC layer and cloud storage, and onnxruntime's library for C programs.
rm pyarrow/*flight* pyarrow/libarrow_azure* pyarrow/libarrow_gcs* pyarrow/libarrow_s3*
rm pyarrow/_azurefs* pyarrow/_gcsfs* pyarrow/_s3fs*
rm onnxruntime/capi/libonnxruntime.so.*

# Only these are stripped, because strip can break a library that was patched to fit into its wheel.
strip --strip-unneeded torch/lib/libtorch_cpu.so torch/lib/libtorch_python.so \
    ray/_raylet.so ray/core/src/ray/gcs/gcs_server ray/core/src/ray/raylet/raylet \
    pyarrow/libarrow.so.* pyarrow/libarrow_compute.so.* pyarrow/libparquet.so.* \
    cryptography/hazmat/bindings/*.so lz4/*/*.so yaml/*.so
find pip setuptools -name __pycache__ -prune -exec rm -r {} +

# The server's user cannot write bytecode here. This writes it for the modules that are used, and no others.
# It also fails the build if anything above has broken one of them.
python -W ignore - <<'PYTHON'
import PIL.WebPImagePlugin, backports.zstd
import cryptography.x509, fastapi, onnxruntime, prometheus_client, tensorboardX, typer, uvicorn
import ray.rllib.algorithms.appo.torch.appo_torch_learner, ray.rllib.algorithms.ppo.torch.ppo_torch_learner
import torch

model = torch.nn.Linear(2, 2).eval()
torch.optim.Adam(model.parameters())
torch.onnx.export(model, (torch.zeros(1, 2),), dynamo=True, verbose=False)
PYTHON
