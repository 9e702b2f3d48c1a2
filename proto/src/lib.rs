//! Weir's gRPC contracts, generated from the `.proto` files beside this crate.

mod codec;

/// The public API.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("weir.v1");
}

/// What an agent and its own workers say to each other. Not a public API.
#[allow(clippy::large_enum_variant)]
pub mod worker {
    tonic::include_proto!("weir.worker.v1");
}

/// Workers of this release write checkpoints in this format. Agents with an older one take no part in moves.
pub const CHECKPOINT_FORMAT: u32 = 3;

/// This is the largest message on any connection: several times a scenario of 5,000 nodes.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The public API's descriptors, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptors");
