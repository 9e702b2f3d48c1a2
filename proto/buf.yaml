version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
breaking:
  use:
    - FILE
  # An agent and its workers are one binary, so what they say to each other may change.
  ignore:
    - weir/worker
