# yaml-language-server: $schema=zoofuse.schema.json
# A whole zoo in S3, refreshed for two kinds of GPU and for CPU, on the Ray cluster that the command runs in.

stores:
  zoo: {url: "s3://${ZOO_BUCKET}/raw", endpoint: "${S3_ENDPOINT:-}"}
  optimized: {url: "s3://${ZOO_BUCKET}/optimized", endpoint: "${S3_ENDPOINT:-}"}

targets:
  cpu: {provider: cpu, threads: 4}
  h100: {provider: cuda, accelerator: H100, precisions: [fp32, fp16]}
  l4: {provider: cuda, accelerator: L4, precisions: [fp32, fp16]}

models:
  - store: zoo
    exclude: [archive/]
  # The last entry wins, so the search models get these settings on the GPUs.
  - store: zoo
    include: [search/]
    targets: [h100, l4]
    require: {attention: 1}

publish: {store: optimized, metrics: zoofuse.prom}

cluster: {address: auto, wait: 20m}
