//! Feeds the parsers whatever libFuzzer comes up with.
#![no_main]

use weir_operators::invariants;

fn write_samples() -> std::io::Result<()> {
    let mut samples = invariants::samples().into_iter().enumerate();
    samples.try_for_each(|(index, sample)| std::fs::write(format!("corpus/sample-{index}"), sample))
}

libfuzzer_sys::fuzz_target!(init: write_samples().expect("start it with fuzz/run"), |data: &[u8]| invariants::any(data));
