# yaml-language-server: $schema=zoofuse.schema.json
# An embedding model in int8, timed as it is served, and judged on real text, also by a measure of our own.
# int8 pays on CPUs with int8 instructions, such as VNNI. Where it does not, the original is published.

stores:
  hub: {url: hf://Xenova/all-MiniLM-L6-v2}
  optimized: {url: ../optimized/int8}

targets:
  cpu: {provider: cpu, precisions: [int8], threads: 2}

models:
  - store: hub
    include: [onnx/model.onnx]
    shapes:
      - {batch_size: 1, sequence_length: 32}
      - {batch_size: 8, sequence_length: 128}
    min_speedup: 1.2
    samples: samples.txt
    measure: {function: checks.py:similarity_shift, budget: 0.01}

publish: {store: optimized}
