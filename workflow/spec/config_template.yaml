# yaml-language-server: $schema=zoofuse.schema.json
#
# As it stands, this optimizes one small public model into the folder `optimized`.
# `zoofuse plan` shows what would be done, and `zoofuse run` does it. The commented keys show the rest.
# Paths are relative to this file. ${NAME} and ${NAME:-default} come from the environment.

stores:
  hub: {url: hf://Xenova/all-MiniLM-L6-v2}   # Hugging Face, read only
  optimized: {url: ./optimized}              # a folder
  # zoo:                                     # credentials come from boto3's usual chain
  #   url: s3://models/raw
  #   endpoint: http://127.0.0.1:8333        # leave out for AWS; also region, profile, anonymous, kms_key

# fusion_sets:                               # `default` is built in and holds every fusion
#   norms: [layer_norm, skip_layer_norm]

targets:
  cpu: {provider: cpu, precisions: [fp32]}   # add int8 for more speed at some loss of accuracy
  # h100: {provider: cuda, accelerator: H100, precisions: [fp32, fp16]}

models:                                      # where entries overlap, the last one applies
  - store: hub
    include: [onnx/model.onnx]               # the default is every .onnx file; `exclude` works the same way
    # side_files: [labels.csv]               # further files to publish with each model
    # targets: [cpu]                         # the default is all of them
    # fusion_sets: [default, norms]          # several sets are raced
    # shapes: [{batch_size: 8, sequence_length: 128}]   # the sizes to time
    # padding: right                         # a promise about callers, which allows faster kernels
    # min_speedup: 1.05                      # below this gain, the original is published
    # tolerance: {fp32: 1e-4}                # the relative error allowed
    # require: {attention: 6}                # fail if fewer than this were fused
    # samples: sentences.txt                 # real inputs, by which int8 is calibrated and judged
    # measure: {function: checks.py:recall, budget: 0.01}   # your own score, and how far it may move
    # accept: checks.py:same_ranking         # your own check of both models' outputs

publish:
  store: optimized
  # metrics: zoofuse.prom                    # Prometheus metrics, replaced by each run
  # prune: true                              # unpublish what has left its source or this config

# cluster:
#   address: auto                            # the default, `local`, starts a Ray of its own
#   wait: 10m                                # for a node that can serve a target
