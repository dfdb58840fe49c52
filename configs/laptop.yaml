# yaml-language-server: $schema=zoofuse.schema.json
# One public model, from Hugging Face into a folder. Needs no GPU, bucket or cluster.

stores:
  hub: {url: hf://Xenova/all-MiniLM-L6-v2}
  optimized: {url: ../optimized}

targets:
  # int8 is judged on the samples, by the cosine of the embeddings. One thread suits a service with a process a core.
  cpu: {provider: cpu, precisions: [int8], threads: 1}

models:
  - store: hub
    include: [onnx/model.onnx]
    # Its tokenizer pads on the right, and pooling ignores the padding, so padded tokens can be skipped.
    padding: right
    samples: samples.txt
    shapes: {batch_size: 8, sequence_length: 64}

publish: {store: optimized}
