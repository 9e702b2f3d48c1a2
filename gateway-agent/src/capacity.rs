//! What this machine has to offer.

use std::hint::black_box;

use weir_operators::api::clock;
use weir_proto::v1 as pb;

const ROUNDS: u32 = 200_000;
/// A round has three shifts, three exclusive ors, a multiplication and three instructions for the loop.
const INSTRUCTIONS_PER_ROUND: f64 = 10.0;
const TRIALS: usize = 9;

pub fn measure(cores: Option<f64>, memory_bytes: Option<f64>, ceiling_millicores: u32) -> pb::Capacity {
    let cores =
        cores.unwrap_or_else(|| std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64));
    pb::Capacity {
        millicores: ((cores * 1000.0).round() as u32).clamp(1, ceiling_millicores.max(1)),
        memory_bytes: memory_bytes.map_or_else(installed_memory, |bytes| bytes as u64),
        speed: speed(),
    }
}

/// Returns the machine's memory, or what this process's cgroups allow if that is less.
pub fn installed_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.total_memory().min(crate::cpu::memory_limit().unwrap_or(u64::MAX))
}

/// Measures one core's instructions per nanosecond on a fixed chain of integer work; the reference core does
/// 1. It counts CPU time and keeps the best trial, so a busy or throttled machine reads the same.
fn speed() -> f64 {
    let trial = |_| {
        let (start, mut value) = (clock::thread_cpu(), black_box(1u64));
        for _ in 0..ROUNDS {
            value ^= value >> 12;
            value ^= value << 25;
            value = (value ^ (value >> 27)).wrapping_mul(0x2545_f491_4f6c_dd1d);
        }
        black_box(value);
        clock::thread_cpu() - start
    };
    f64::from(ROUNDS) * INSTRUCTIONS_PER_ROUND
        / (0..TRIALS).map(trial).min().unwrap_or_default().max(1) as f64
}
