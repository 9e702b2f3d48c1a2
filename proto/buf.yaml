version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_ENUM
  ignore_only:
    COMMENT_MESSAGE:
      - weir/worker
    COMMENT_ENUM:
      - weir/worker
breaking:
  use:
    - FILE
  # An agent and its workers are one binary, so what they say to each other may change.
  ignore:
    - weir/worker
