//! Sources and sinks.

pub mod file;
mod grpc;
mod http_sink;
mod http_source;
mod intake;
mod intake_source;
mod journal;
mod listen;
pub mod mqtt;
mod outlet;
pub mod tls;

use std::sync::Arc;

use weir_model::catalog::{Broker, Config, FileSource, MqttSink, MqttSource};

use crate::api::{Operator, OperatorContext, OperatorSpec, Source, clock::Nanos, host::Host};
use intake_source::IntakeSource;
use outlet::OutletSink;

pub fn dialer(broker: &Broker, spec: &OperatorSpec, host: &Arc<Host>) -> mqtt::Dialer {
    mqtt::Dialer::new(broker, broker.client_id(&spec.uid, &spec.name), host)
}

pub fn source(
    spec: &OperatorSpec,
    state: &[u8],
    context: &OperatorContext,
    now: Nanos,
) -> anyhow::Result<Box<dyn Source>> {
    let (name, host) = (&spec.name, &context.host);
    Ok(Box::new(match &spec.config {
        Config::FileSource(config) if config.pattern().is_some() => {
            return Ok(Box::new(file::FileSet::open(config, &host.paths, state)?));
        }
        Config::FileSource(config) => {
            let schedule = file::schedule(config, |name| spec.file(name, context))?;
            return Ok(Box::new(file::SingleFile::open(
                config,
                &host.paths.resolve(&config.path)?,
                schedule,
                state,
                now,
            )?));
        }
        Config::MqttSource(config) => IntakeSource::start(
            name,
            &config.decoding,
            config.topic_field.clone(),
            state,
            context,
            |intake| mqtt::subscribe(config, dialer(&config.broker, spec, host), intake),
        )?,
        Config::HttpSource(endpoint, decoding) => {
            IntakeSource::start(name, decoding, None, state, context, |intake| {
                listen::start(endpoint, host, &intake.notice, http_source::routes(intake.clone()))
            })?
        }
        Config::GrpcSource(endpoint, decoding) => {
            IntakeSource::start(name, decoding, None, state, context, |intake| {
                listen::start(endpoint, host, &intake.notice, grpc::publish_routes(intake.clone())?)
            })?
        }
        _ => anyhow::bail!("it is not a source"),
    }))
}

pub fn sink(
    spec: &OperatorSpec,
    state: &[u8],
    context: &OperatorContext,
) -> anyhow::Result<Box<dyn Operator>> {
    let host = &context.host;
    Ok(Box::new(match &spec.config {
        Config::FileSink { path, encoding } => {
            return Ok(Box::new(file::FileSink::open(host.paths.resolve(path)?, encoding, state)?));
        }
        Config::MqttSink(config) => OutletSink::start(0, state, context, |outlet| {
            mqtt::publish(config, dialer(&config.broker, spec, host), outlet)
        })?,
        Config::HttpSink(config) => {
            OutletSink::start(0, state, context, |outlet| http_sink::start(config, host, outlet))?
        }
        Config::GrpcSink(endpoint) => OutletSink::start(grpc::KEPT_BYTES, state, context, |outlet| {
            listen::start(endpoint, host, &outlet.notice, grpc::subscribe_routes(outlet.clone())?)
        })?,
        _ => anyhow::bail!("it is not a sink"),
    }))
}

/// Checks that a source or a sink could run on this node. It changes nothing and makes no connection.
pub fn check(config: &Config, host: &Host) -> anyhow::Result<()> {
    match config {
        Config::FileSource(source) if source.pattern().is_some() => {
            file::FileSet::open(source, &host.paths, &[])?.next(0, &mut Vec::new()).map(drop)
        }
        Config::FileSource(source @ FileSource { path, .. }) => {
            file::SingleFile::open(source, &host.paths.resolve(path)?, None, &[], 0).map(drop)
        }
        Config::FileSink { path, encoding } => file::check_writable(&host.paths.resolve(path)?, encoding),
        Config::MqttSource(MqttSource { broker, .. }) | Config::MqttSink(MqttSink { broker, .. }) => {
            mqtt::Credentials::read(broker, host).map(drop)
        }
        Config::HttpSink(sink) => http_sink::Poster::new(sink, host).map(drop),
        Config::HttpSource(endpoint, _) | Config::GrpcSource(endpoint, _) | Config::GrpcSink(endpoint) => {
            listen::ServerSettings::new(endpoint, host).map(drop)
        }
        _ => Ok(()),
    }
}
