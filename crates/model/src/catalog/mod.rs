//! What validation and the control plane ask of a kind of operator, and the settings that kinds share.
//!
//! The kinds themselves are in `weir-operators`, which hands them to this crate as a [`Catalog`].

pub mod connectors;
mod engines;
mod fields;
pub mod formats;
mod kind;
pub mod network;
pub mod settings;

pub use self::{
    engines::*,
    fields::FieldUse,
    formats::{Decimal, Decoding, Encoding, Format, LineProtocol, TimeUnit},
    kind::{Admission, Catalog, Kind, MAIN, Manual, REJECTED, Role, Settings, read_kind},
    network::{Broker, SECRET_PREFIX, Secret, Tls},
    settings::stays_inside,
};
