//! What the reference says of the settings that several kinds share. A kind's own manual comes first.

pub const SETTINGS: &[(&str, &str)] = &[
    (
        "format",
        "The [input format](../connectors.md#input-formats) of a source, or the [output \
        format](../connectors.md#output-formats) of a sink. The default is `jsonl`, or `csv` if \
        `columns` or `separator` is set.",
    ),
    (
        "columns",
        "The names of the CSV columns. Reading needs them only for text without a header, and a CSV sink \
        writes exactly these fields.",
    ),
    (
        "separator",
        "The character between CSV cells: `\",\"`, `\";\"`, `\"|\"` or `tab`. By default it is \
        [detected](../connectors.md#csv).",
    ),
    (
        "decimal",
        "The decimal mark of the formats `csv` and `value`, either `point` or `comma`; the other mark, \
        spaces and apostrophes then group thousands. By default it is [detected](../connectors.md#csv).",
    ),
    (
        "text",
        "The CSV columns that stay text even if they look like numbers, such as versions and ids like \
        `1.10`.",
    ),
    (
        "units",
        "Whether the format `senml` keeps each entry's unit, in a field called `NAME_unit`. The default \
        is `false`.",
    ),
    (
        "time_unit",
        "The unit of a numeric time: `s`, `ms`, `us` or `ns`. The default is `ms`, but unless you set it, \
        a number that looks like Unix seconds is rejected.",
    ),
    ("arrival_field", "The field that gets the time at which the message arrived, in Unix milliseconds."),
    (
        "measurement",
        "The name of the measurement under the format `influx`. By default it is the value of the \
        record's field `measurement`.",
    ),
    (
        "tags",
        "The fields that the format `influx` writes as tags, or `[]` for none. By default every text \
        field is a tag.",
    ),
    (
        "integers",
        "The fields that the format `influx` writes as integers. Other numbers are written as floats, so \
        that a field keeps one type.",
    ),
    (
        "time",
        "The field with the record's time, as a number or as text like `2026-03-01T14:30:00Z`, \
        `01.03.2026 14:30` or `1 Mar 2026 14:30`. The default is `timestamp`. A window needs one, which \
        a source's `arrival_field` can supply. For other operators, a record without the default field \
        has the time of its arrival.",
    ),
    ("tls", "The certificates to use, as [files on the operator's node](../connectors.md#tls)."),
    (
        "tls.ca",
        "The file with the authorities that may sign the other side's certificate. An operator that dials \
        trusts the system's authorities by default, and one that listens requires a client certificate \
        only if this is set.",
    ),
    (
        "tls.cert",
        "The file with the operator's own certificate. An operator that listens with TLS needs one, and \
        one that dials needs it only if the server asks for it.",
    ),
    ("tls.key", "The file with the private key of `tls.cert`. The key cannot have a passphrase."),
    ("username", "The user to log in as, given as text or as a [secret](../connectors.md#secrets)."),
    ("password", "The user's password, which must be given as a [secret](../connectors.md#secrets)."),
    (
        "token",
        "A [secret](../connectors.md#secrets) that callers must send as `Authorization: Bearer TOKEN` or \
        `Authorization: Token TOKEN`. By default no token is needed.",
    ),
    (
        "listen",
        "The `HOST:PORT` to listen on; with port 0, `weir apply` and `weir status` show the port, which \
        changes at each restart. An address beyond loopback needs `tls` together with `token` or \
        `tls.ca`, unless the agent runs with `--insecure`.",
    ),
    ("broker", "The broker's URL, as `mqtt://HOST[:1883]` or `mqtts://HOST[:8883]`."),
    ("version", "The version of MQTT, either `3.1.1` or `5`. The default is `3.1.1`."),
    ("qos", "The MQTT quality of service, either 0 or 1. The default is 1."),
    (
        "client_id",
        "The MQTT client id, which no two operators may share at one broker, so put `${site}` in it if \
        instances use a common broker. By default Weir makes one that outlasts restarts.",
    ),
    ("topic_field", "The field that gets the message's topic."),
    (
        "brokers",
        "One Kafka broker as `HOST:PORT`, or a list of them. The brokers must run Kafka 3.9 or later.",
    ),
    (
        "sasl",
        "The SASL mechanism for `username` and `password`: `plain`, `scram-sha-256` or `scram-sha-512`. \
        The default is `plain`.",
    ),
    (
        "key",
        "The fields by which records are grouped, and divided among [replicas](../pipelines.md#replicas); \
        without a key, an operator with state keeps one group for all records. Values are compared as \
        text, so `7`, `7.0` and `\"7\"` are one key, and a key may have up to 1 KiB.",
    ),
    (
        "max_keys",
        "The most keys that each replica holds; by default only the disk bounds them. A record with a \
        further key is rejected, because forgetting a key would silently give wrong results.",
    ),
    (
        "forget_after",
        "A [timer](../pipelines.md#timers) that drops the state of a key once it has been silent this \
        long, and emits nothing. By default keys are never forgotten, so set it for ids that come and \
        go, or they will fill the disk.",
    ),
    (
        "time_format",
        "How other text times are written, in the notation of `strftime`, such as `\"%d.%m.%Y \
        %H:%M:%S\"`.",
    ),
    (
        "time_zone",
        "The zone of text that has no offset, such as `Europe/Berlin`; the default is UTC. In the hour \
        that comes twice, the key's earlier readings tell which is meant.",
    ),
    (
        "fields",
        "The fields that the source's records have. With this list, `weir validate` and `weir apply` \
        refuse a [misspelt field](../pipelines.md#fields) downstream. It changes no record.",
    ),
    (
        "aggregates",
        "A mapping from each output field to `count` or `partial`, or to a function of a field, as in \
        `max(temperature)`. The functions are `count`, `sum`, `mean` (or `avg`), `min`, `max`, \
        `variance`, `stddev`, `first`, `last`, `median`, a percentile such as `p95` or `p99.9`, and \
        `time_mean`. Percentiles are interpolated. They are exact for up to 2,000 readings in a window, \
        and estimated by a t-digest beyond that.",
    ),
    (
        "command",
        "The program and its arguments as a list, which no shell reads. The program is a name on the \
        agent's `PATH`, an absolute path, or `./NAME` for an executable among `files`.",
    ),
    (
        "files",
        "Up to 1,000 [carried files](../pipelines.md#carried-files), named singly or by directory, beside \
        the pipeline's file or below it. In a directory, `__pycache__` and names that start with `.` are \
        left out.",
    ),
    (
        "settings",
        "A mapping that the program gets as JSON in `WEIR_SETTINGS`. It is stored with the pipeline and \
        printed, so `weir apply` refuses one that plainly holds a password, token or key.",
    ),
    (
        "secrets",
        "A mapping from an environment variable of the program to the [secret](../connectors.md#secrets) \
        that it gets. A name cannot be `PATH`, or start with `WEIR_` or a prefix that loads code, such \
        as `LD_` or `PYTHON`.",
    ),
];
