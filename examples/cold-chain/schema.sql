CREATE TABLE alarms (
    sensor text NOT NULL,
    alarm text NOT NULL,
    alarm_state text NOT NULL,
    alarm_since timestamptz NOT NULL,
    alarm_time timestamptz NOT NULL,
    -- These two are of the sensor's latest reading.
    "timestamp" timestamptz,
    celsius double precision
);

CREATE TABLE energy (
    meter text NOT NULL,
    day date NOT NULL,
    hours double precision NOT NULL,
    kwh double precision,
    partial boolean
);
