# DUPLEX_API_KEY=... docker compose --profile cpu up     or --profile gpu. See docs/guide/containers.md.
name: duplex-server

x-server: &server
  build: .
  image: duplex-server
  pull_policy: build
  init: true
  restart: unless-stopped
  env_file:
    - path: server.env # any other DUPLEX_ variables
      required: false
  environment:
    DUPLEX_API_KEY: ${DUPLEX_API_KEY:?make one with openssl rand -hex 24}
    DUPLEX_DRAIN_SECONDS: 120
    DUPLEX_WEBRTC_ADDRESS: ${DUPLEX_WEBRTC_ADDRESS:-127.0.0.1}
    DUPLEX_WEBRTC_PORTS: 20000-20127
  ports:
    - 20000-20127:20000-20127/udp
  stop_grace_period: 140s # the drain, and 20 s for goodbyes
  volumes:
    - models:/models
    - data:/data
  depends_on: [caddy] # so that Caddy stops last, and carries the calls that are draining
  networks:
    default:
      aliases: [server]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  cpu:
    <<: *server
    profiles: [cpu]
    command: [duplex-server, --engine, cascade]

  gpu:
    <<: *server
    profiles: [gpu]
    command: [duplex-server, --engine, minicpmo]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  caddy:
    image: caddy:2.11
    profiles: [cpu, gpu]
    restart: unless-stopped
    environment:
      DUPLEX_DOMAIN: ${DUPLEX_DOMAIN:-localhost}
    ports:
      - 80:80
      - 443:443
    volumes:
      - ./deploy/Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data

volumes:
  models:
  data:
  certificates:
