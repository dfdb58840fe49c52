# A Ray cluster and an S3 server on one machine, for trying zoofuse out. No port is published.
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose run --rm run
name: zoofuse

x-environment: &environment
  AWS_ACCESS_KEY_ID: tryout-access
  AWS_SECRET_ACCESS_KEY: tryout-secret
  AWS_DEFAULT_REGION: us-east-1
  S3_ENDPOINT: http://s3:8333
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to any long random text}

x-zoofuse: &zoofuse
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: cpu}
  environment: *environment
  volumes: [./zoofuse.yaml:/etc/zoofuse/zoofuse.yaml:ro]
  shm_size: 2gb

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -ip=s3 -s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=100
    environment: *environment
    volumes: [s3:/data]

  bucket:
    <<: *zoofuse
    depends_on: [s3]
    # boto3's retries wait for the server to start.
    command:
      - python
      - -c
      - |
        import os, boto3, botocore.config
        patient = botocore.config.Config(retries={"mode": "standard", "total_max_attempts": 12})
        s3 = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT"], config=patient)
        if "models" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="models")

  head:
    <<: *zoofuse
    command: ray start --head --block --num-cpus=0 --port=6379 --dashboard-host=head
    healthcheck:
      test: [CMD, ray, job, list, --address=http://head:8265]
      interval: 10s
      start_period: 1m

  worker:
    <<: *zoofuse
    depends_on: {head: {condition: service_healthy}}
    command: ray start --block --address=head:6379

  run:
    <<: *zoofuse
    profiles: [run]
    depends_on:
      bucket: {condition: service_completed_successfully}
      head: {condition: service_healthy}
      worker: {condition: service_started}
    command: ray job submit --address=http://head:8265 -- zoofuse run /etc/zoofuse/zoofuse.yaml

volumes:
  s3:
