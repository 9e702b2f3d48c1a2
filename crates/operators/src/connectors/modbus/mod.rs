//! The settings of a source that polls Modbus devices.

#[cfg(feature = "modbus")]
mod line;
#[cfg(feature = "modbus")]
mod poller;
#[cfg(feature = "modbus")]
mod registers;

use weir_model::{
    catalog::{
        Role, Settings,
        network::host_and_port,
        settings::{count_or, duration, number, optional_text},
    },
    reader::{Field, Fields},
};

use super::{buffered_source::JOURNAL_ANCHOR, unless_built};
use crate::api::{Config, Kind, Manual};

pub const KIND: Kind =
    Kind::new("modbus-source", "Polls the registers of Modbus devices", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Polls the registers of Modbus devices over TCP or a serial line. Each poll of a device becomes a \
        record with `device`, `timestamp` and a field for each register. A value that could not be read \
        is null, and `weir status` names the device or the register. Under backpressure, polls are \
        skipped.\n\n\
        Each TCP device has its own connection, while the devices on one serial line take turns. There, \
        an absent device holds the others up for one `timeout` at first, and then once a minute. Timers \
        downstream stand still only while no device answers.\n\n\
        A serial port must be open to the workers' user and lie within an `--allow-path`, which may name \
        the port itself. The packaged agent sees no devices until you add `PrivateDevices=no`, \
        `DeviceAllow=char-ttyUSB rw` and `SupplementaryGroups=dialout` with `systemctl edit weir-agent`.",
    example: "interval: 1s\n\
        devices:\n\
        \x20 - {name: oven, url: \"tcp://192.168.0.10:502\"}\n\
        \x20 - {name: press, url: \"rtu:///dev/ttyUSB0\", unit: 3, baud: 19200, parity: even}\n\
        registers:\n\
        \x20 volts: {address: 0, type: float32}\n\
        \x20 kilowatts: {address: 2, type: int32, scale: 0.01}\n\
        \x20 running: {address: 7, table: coil}",
    settings: &[
        ("devices", "The list of devices to poll, with up to 1,024 entries."),
        (
            "devices.url",
            "The device's address: `tcp://HOST[:502]`, `rtu+tcp://HOST:PORT` for a serial server, or \
            `rtu://PATH` for a serial port.",
        ),
        ("devices.name", "The device's name in records. The default is `URL#UNIT`."),
        ("devices.unit", "The device's Modbus address. The default is 1."),
        ("devices.baud", "The speed of a serial port. The default is 9600."),
        ("devices.parity", "The parity of a serial port: `none`, `even` or `odd`. The default is `none`."),
        ("devices.stop_bits", "The stop bits of a serial port, either 1 or 2. The default is 1."),
        ("devices.registers", "The device's own map, which replaces `registers` and has the same form."),
        ("devices.registers.address", "This is the same as `registers.address`."),
        ("devices.registers.table", "This is the same as `registers.table`."),
        ("devices.registers.type", "This is the same as `registers.type`."),
        ("devices.registers.bit", "This is the same as `registers.bit`."),
        ("devices.registers.scale", "This is the same as `registers.scale`."),
        ("devices.registers.offset", "This is the same as `registers.offset`."),
        ("devices.registers.word_order", "This is the same as `registers.word_order`."),
        ("devices.registers.byte_order", "This is the same as `registers.byte_order`."),
        (
            "registers",
            "A mapping from a field's name to a register. It serves every device that has no map of its \
            own.",
        ),
        (
            "registers.address",
            "The register's address, which is required. It counts from 0, so a manual's 40001 is holding \
            register 0.",
        ),
        (
            "registers.table",
            "The register's table: `holding`, `input`, `coil` or `discrete`. The default is `holding`.",
        ),
        (
            "registers.type",
            "The value's type: `int16`, `uint16`, `int32`, `uint32`, `int64`, `uint64`, `float32` or \
            `float64`. The default is `uint16`.",
        ),
        ("registers.bit", "One bit of the register, from 0 to 15, to read as a boolean."),
        ("registers.scale", "The factor by which the value is multiplied. The default is 1."),
        ("registers.offset", "The number that is added after scaling. The default is 0."),
        (
            "registers.word_order",
            "The order of this value's words, either `big` or `little`. The default is the source's \
            `word_order`.",
        ),
        (
            "registers.byte_order",
            "The order of the bytes in each word, either `big` or `little`. The default is `big`.",
        ),
        ("interval", "The time between polls. The default is `1s`."),
        ("timeout", "The longest wait for one answer. The default is `1s`."),
        (
            "word_order",
            "This is `big` if the high word of a long value comes first, and `little` otherwise. The \
            default is `big`.",
        ),
        (
            "max_gap",
            "How many unmapped addresses in a row one request may span. The default is 0, which joins \
            only neighbouring registers.",
        ),
    ],
};

const MOST_DEVICES: usize = 1024;
const OWN_FIELDS: [&str; 2] = ["device", "timestamp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Table {
    Holding,
    Input,
    Coil,
    Discrete,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Type {
    /// This is a coil, a discrete input, or one bit of a register, counted from the lowest.
    Bit(u8),
    Signed,
    Unsigned,
    Float,
}

#[derive(Clone, Debug, PartialEq)]
struct Register {
    name: String,
    table: Table,
    address: u16,
    words: u16,
    kind: Type,
    has_low_word_first: bool,
    has_low_byte_first: bool,
    scale: f64,
    offset: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Parity {
    None,
    Even,
    Odd,
}

#[derive(Clone, Debug, PartialEq)]
enum Wire {
    Tcp(String, u16),
    /// A serial server passes RTU frames on as they are.
    RtuOverTcp(String, u16),
    Serial {
        path: String,
        baud: u32,
        parity: Parity,
        stop_bits: u8,
    },
}

#[derive(Clone, Debug, PartialEq)]
struct Device {
    name: String,
    wire: Wire,
    unit: u8,
    registers: Vec<Register>,
}

#[derive(Clone, Debug, PartialEq)]
struct ModbusSource {
    devices: Vec<Device>,
    interval_seconds: f64,
    timeout_seconds: f64,
    /// One request may span this many addresses that the map does not have.
    max_gap: u16,
}

fn is_little(fields: &Fields, key: &'static str) -> Option<bool> {
    fields.get(key)?.choice(&[("big", false), ("little", true)])
}

fn register(name: &str, fields: &Fields, has_low_word_first: bool) -> Option<Register> {
    use Type::*;
    let tables = [
        ("holding", Table::Holding),
        ("input", Table::Input),
        ("coil", Table::Coil),
        ("discrete", Table::Discrete),
    ];
    let table = fields.get("table").and_then(|field| field.choice(&tables)).unwrap_or(Table::Holding);
    let types = [
        ("int16", (Signed, 1)),
        ("uint16", (Unsigned, 1)),
        ("int32", (Signed, 2)),
        ("uint32", (Unsigned, 2)),
        ("int64", (Signed, 4)),
        ("uint64", (Unsigned, 4)),
        ("float32", (Float, 2)),
        ("float64", (Float, 4)),
    ];
    let (kind, words) = fields.get("type").and_then(|field| field.choice(&types)).unwrap_or((Unsigned, 1));
    let bit = u8::try_from(count_or(fields, "bit", 0..=15, u64::MAX)).ok();
    let is_bit = table >= Table::Coil || bit.is_some();
    for key in ["type", "scale", "offset"].into_iter().filter(|_| is_bit) {
        fields.refuse(key, &format!("a single bit has no `{key}`"), "remove it");
    }
    if table >= Table::Coil {
        fields.refuse("bit", "only a register has several bits", "remove it");
    }
    let register = Register {
        name: name.to_owned(),
        table,
        address: count_or(fields, "address", 0..=65_536 - u64::from(words), 0) as u16,
        words,
        kind: if is_bit { Bit(bit.unwrap_or(0)) } else { kind },
        has_low_word_first: is_little(fields, "word_order").unwrap_or(has_low_word_first),
        has_low_byte_first: is_little(fields, "byte_order").unwrap_or(false),
        scale: number(fields, "scale", -1e30..=1e30).unwrap_or(1.0),
        offset: number(fields, "offset", -1e30..=1e30).unwrap_or(0.0),
    };
    if OWN_FIELDS.contains(&name) {
        return fields.fail(&format!("the source sets `{name}` itself"), "give the register another name");
    }
    fields.require("address", "0").map(|_| register)
}

fn registers(fields: &Fields, has_low_word_first: bool) -> Option<Vec<Register>> {
    let one = |name: &str, field: &Field| field.mapping(|own| register(name, own, has_low_word_first))?;
    Some(fields.get("registers")?.named_table(one)?.into_values().collect())
}

fn wire(fields: &Fields) -> Option<Wire> {
    let parities = [("none", Parity::None), ("even", Parity::Even), ("odd", Parity::Odd)];
    let parity = fields.get("parity").and_then(|field| field.choice(&parities)).unwrap_or(Parity::None);
    let (baud, stop_bits) = (
        count_or(fields, "baud", 50..=4_000_000, 9600) as u32,
        count_or(fields, "stop_bits", 1..=2, 1) as u8,
    );
    let field = fields.require("url", "tcp://192.168.0.10:502")?;
    let wire = match field.text()?.trim().split_once("://") {
        Some(("rtu", path)) if path.starts_with('/') => {
            return Some(Wire::Serial { path: path.to_owned(), baud, parity, stop_bits });
        }
        Some(("tcp", rest)) => {
            host_and_port(rest.trim_end_matches('/'), 502).map(|(host, port)| Wire::Tcp(host, port))
        }
        Some(("rtu+tcp", rest)) => {
            host_and_port(rest.trim_end_matches('/'), 502).map(|(host, port)| Wire::RtuOverTcp(host, port))
        }
        _ => None,
    };
    for key in ["baud", "parity", "stop_bits"] {
        fields.refuse(key, &format!("only a serial port has `{key}`"), "remove it");
    }
    wire.or_else(|| {
        field.fail(
            "this is not a device's URL",
            "write tcp://HOST:502, rtu+tcp://HOST:PORT or rtu:///dev/ttyUSB0",
        )
    })
}

impl Wire {
    /// Returns whether the two are one line, on which only one device can be asked at a time.
    fn is_shared_with(&self, other: &Wire) -> bool {
        match (self, other) {
            (Wire::Serial { path, .. }, Wire::Serial { path: other, .. }) => path == other,
            _ => matches!(self, Wire::RtuOverTcp(..)) && self == other,
        }
    }
}

fn device(fields: &Fields, common: &[Register], has_low_word_first: bool) -> Option<Device> {
    let (wire, name, unit) =
        (wire(fields), optional_text(fields, "name"), count_or(fields, "unit", 0..=255, 1) as u8);
    let registers = registers(fields, has_low_word_first).unwrap_or_else(|| common.to_vec());
    if common.is_empty()
        && fields
            .get("registers")
            .is_none_or(|field| field.json().as_object().is_some_and(|own| own.is_empty()))
    {
        fields.fail::<()>(
            "the device has no `registers`",
            "add some, like {voltage: {address: 0, type: float32}}",
        );
    }
    let (wire, url) = (wire?, optional_text(fields, "url")?);
    if unit == 0 && !matches!(wire, Wire::Tcp(..)) {
        fields.refuse("unit", "0 is a broadcast, which no device answers", "use the device's own address");
    }
    Some(Device { name: name.unwrap_or_else(|| format!("{url}#{unit}")), wire, unit, registers })
}

fn read(fields: &Fields) -> Option<Config> {
    let [interval_seconds, timeout_seconds] =
        ["interval", "timeout"].map(|key| fields.get(key).and_then(duration).unwrap_or(1.0));
    let (max_gap, has_low_word_first) =
        (count_or(fields, "max_gap", 0..=123, 0) as u16, is_little(fields, "word_order") == Some(true));
    let common = registers(fields, has_low_word_first).unwrap_or_default();
    let field = fields.require("devices", "[{url: \"tcp://192.168.0.10:502\"}]")?;
    if field.json().as_array().is_some_and(|all| !(1..=MOST_DEVICES).contains(&all.len())) {
        return field.fail(
            format!("a source polls from 1 to {MOST_DEVICES} devices"),
            "list them, or use several sources",
        );
    }
    let devices: Vec<Device> = field
        .list(|item| item.mapping(|own| device(own, &common, has_low_word_first)))?
        .into_iter()
        .collect::<Option<_>>()?;
    for (index, Device { name, wire, .. }) in devices.iter().enumerate() {
        if devices[..index].iter().any(|other| other.name == *name) {
            return field.fail(format!("two devices are called `{name}`"), "give each a `name` of its own");
        }
        if devices[..index].iter().any(|other| other.wire.is_shared_with(wire) && other.wire != *wire) {
            return field.fail(
                format!("`{name}` has other serial settings than its port's first device"),
                "make them agree",
            );
        }
    }
    Some(Config::of(ModbusSource { devices, interval_seconds, timeout_seconds, max_gap }))
}

impl Settings for ModbusSource {
    fn role(&self) -> Role {
        Role::Source
    }

    fn anchor(&self) -> Option<String> {
        Some(JOURNAL_ANCHOR.to_owned())
    }
}

unless_built!("modbus", ModbusSource);
