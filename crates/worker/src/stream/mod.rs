//! The two ends of a stream, with the spools and the transfers of state that use the same links.

pub mod event;
pub mod inbox;
pub mod liveness;
pub mod outbox;
pub mod packed;
pub mod repeats;
pub mod retained;
pub mod send_lane;
pub mod spool;
pub mod transfer;
mod window;
