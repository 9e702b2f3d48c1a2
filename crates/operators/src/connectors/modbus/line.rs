//! One connection or serial port, and the requests on it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, anyhow, bail};
use tokio::net::TcpStream;
use tokio_modbus::{
    ExceptionCode, Response, Slave,
    client::{Client, Context, rtu, tcp},
    slave::SlaveContext,
};
use tokio_serial::{ClearBuffer, SerialPort, SerialStream, StopBits};

use super::{Parity, Table, Wire, registers::Request};
use crate::api::host::Host;

pub struct Line {
    wire: Wire,
    host: Arc<Host>,
    open: Option<Context>,
}

impl Line {
    pub fn new(wire: &Wire, host: &Arc<Host>) -> Line {
        Line { wire: wire.clone(), host: host.clone(), open: None }
    }

    async fn connect(wire: &Wire, host: &Host) -> anyhow::Result<Context> {
        match wire {
            Wire::Tcp(name, port) | Wire::RtuOverTcp(name, port) => {
                let stream = TcpStream::connect((name.as_str(), *port))
                    .await
                    .with_context(|| format!("cannot reach {name}:{port}"))?;
                stream.set_nodelay(true)?;
                Ok(if matches!(wire, Wire::Tcp(..)) { tcp::attach(stream) } else { rtu::attach(stream) })
            }
            Wire::Serial { path, baud, parity, stop_bits } => {
                let parity = match parity {
                    Parity::None => tokio_serial::Parity::None,
                    Parity::Even => tokio_serial::Parity::Even,
                    Parity::Odd => tokio_serial::Parity::Odd,
                };
                let settings =
                    tokio_serial::new(host.paths.resolve(path)?.to_string_lossy(), *baud).parity(parity);
                let settings =
                    settings.stop_bits(if *stop_bits == 2 { StopBits::Two } else { StopBits::One });
                let port = SerialStream::open(&settings).with_context(|| format!("cannot open {path}"))?;
                port.clear(ClearBuffer::Input)?;
                Ok(rtu::attach(port))
            }
        }
    }

    /// The line stays open only after an answer, since a late one would be taken for the next request's.
    async fn exchange(
        &mut self,
        unit: u8,
        request: &Request,
    ) -> anyhow::Result<Result<Vec<u16>, ExceptionCode>> {
        let mut context = match self.open.take() {
            Some(context) => context,
            None => Line::connect(&self.wire, &self.host).await?,
        };
        if let Wire::Serial { baud, .. } = self.wire {
            // Frames are told apart by a silence of three and a half characters.
            tokio::time::sleep(Duration::from_secs_f64((38.5 / f64::from(baud)).max(0.00175))).await;
        }
        let Request { table, address, count, .. } = *request;
        let call = match table {
            Table::Holding => tokio_modbus::Request::ReadHoldingRegisters(address, count),
            Table::Input => tokio_modbus::Request::ReadInputRegisters(address, count),
            Table::Coil => tokio_modbus::Request::ReadCoils(address, count),
            Table::Discrete => tokio_modbus::Request::ReadDiscreteInputs(address, count),
        };
        context.set_slave(Slave(unit));
        let count = usize::from(count);
        let answer = match context.call(call).await? {
            Ok(Response::ReadHoldingRegisters(words) | Response::ReadInputRegisters(words))
                if words.len() == count =>
            {
                Ok(words)
            }
            Ok(Response::ReadCoils(bits) | Response::ReadDiscreteInputs(bits))
                if bits.len().div_ceil(8) == count.div_ceil(8) =>
            {
                Ok(bits.into_iter().map(u16::from).collect())
            }
            Ok(_) => bail!("its answer has the wrong length"),
            Err(code) => Err(code),
        };
        self.open = Some(context);
        Ok(answer)
    }

    /// The inner error is the device's own refusal.
    pub async fn ask(
        &mut self,
        unit: u8,
        request: &Request,
        wait: Duration,
    ) -> anyhow::Result<Result<Vec<u16>, ExceptionCode>> {
        let attempts = async {
            let was_open = self.open.is_some();
            match self.exchange(unit, request).await {
                // Devices close a connection that has been idle.
                Err(_) if was_open => self.exchange(unit, request).await,
                outcome => outcome,
            }
        };
        match tokio::time::timeout(wait, attempts).await.map_err(|_| anyhow!("it does not answer"))?? {
            Err(ExceptionCode::GatewayPathUnavailable | ExceptionCode::GatewayTargetDevice) => {
                bail!("its gateway cannot reach unit {unit}")
            }
            answer => Ok(answer),
        }
    }
}
