# yaml-language-server: $schema=../../configs/zoofuse.schema.json
stores:
  hub: {url: hf://Xenova/all-MiniLM-L6-v2}
  optimized: {url: s3://models/optimized, endpoint: "${S3_ENDPOINT}"}

targets:
  cpu: {provider: cpu, precisions: [fp32, int8]}

models:
  - store: hub
    include: [onnx/model.onnx]
    # Its tokenizer pads on the right, and pooling ignores the padding, so padded tokens can be skipped.
    padding: right

publish: {store: optimized}

cluster: {address: auto}
