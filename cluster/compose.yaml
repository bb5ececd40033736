# A scheduler and two workers on one machine, under mutual TLS. See README.md.
x-common: &common
  build: {context: .., dockerfile: cluster/Dockerfile}
  init: true
  # Only their owner can read the keys.
  user: ${OWNER:?set OWNER to $(id -u)}

services:
  scheduler:
    <<: *common
    command: [start-scheduler.sh, /certificates, scheduler]
    volumes: ["${CERTIFICATES:?set it to the directory that make-certificates.sh made}/scheduler:/certificates:ro"]
    ports: ["127.0.0.1:8786:8786"]
  worker:
    <<: *common
    command: [start-worker.sh, /certificates, "tls://scheduler:8786"]
    volumes: ["${CERTIFICATES}/worker:/certificates:ro"]
    depends_on: [scheduler]
    deploy: {replicas: 2}
