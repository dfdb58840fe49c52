# yaml-language-server: $schema=../../configs/zoofuse.schema.json
stores:
  zoo: {url: s3://models/raw}
  optimized: {url: s3://models/optimized}

targets:
  cpu: {provider: cpu, threads: 4}
  h100: {provider: cuda, accelerator: H100, precisions: [fp32, fp16]}

models:
  - store: zoo

publish: {store: optimized}

cluster: {address: auto, wait: 20m}
