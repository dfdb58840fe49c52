# yaml-language-server: $schema=zoofuse.schema.json
# Diffusion pipelines as optimum exports them. Each part is a model of its own, and `pull` puts them back together.

x-large: &large
  store: pipelines
  time_budget: 1m
  timeout: 30m

stores:
  pipelines: {url: "s3://${ZOO_BUCKET}/diffusion", endpoint: "${S3_ENDPOINT:-}"}
  optimized: {url: "s3://${ZOO_BUCKET}/diffusion-optimized", endpoint: "${S3_ENDPOINT:-}"}

targets:
  gpu: {provider: cuda, precisions: [fp32, fp16]}

models:
  - store: pipelines
  # 512 x 512 pixels, with classifier-free guidance.
  - <<: *large
    include: ["**/unet"]
    shapes: {batch_size: 2, height: 64, width: 64, sequence_length: 77}
  - <<: *large
    include: ["**/vae_decoder"]
    shapes: {batch_size: 1, latent_height: 64, latent_width: 64}

publish: {store: optimized}
