# The values that have no default.
image: {repository: registry.test/firebreak}
storage:
  postgres: {url: "postgres://firebreak@db.test/firebreak"}
  s3: {endpoint: "https://s3.test", bucket: firebreak}
