{
  "context_servers": {
    "num_instances": 1,
    "urls": [
      "127.0.0.1:30096"
    ]
  },
  "generation_servers": {
    "num_instances": 1,
    "urls": [
      "127.0.0.1:27952"
    ]
  },
  "hostname": "127.0.0.1",
  "port": 26000
}
