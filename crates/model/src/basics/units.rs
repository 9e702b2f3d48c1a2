//! Quantities as people write them, and back.

/// A unit says how one kind of quantity is written.
pub struct Unit {
    pub what: &'static str,
    pub example: &'static str,
    /// This gives the factor of a suffix. The empty suffix stands for a bare number.
    factor: fn(&str) -> Option<f64>,
}

/// A duration is parsed into seconds.
pub const DURATION: Unit =
    Unit { what: "a duration", example: "75ms (ns, us, ms, s, min, h or d)", factor: seconds };
/// A bandwidth is parsed into bits per second.
pub const BANDWIDTH: Unit =
    Unit { what: "a bandwidth", example: "100Mbps (bps, Kbps, Mbps or Gbps)", factor: bits_per_second };
/// A size is parsed into bytes.
pub const SIZE: Unit = Unit { what: "a size", example: "512MiB (B, KB to TB, or KiB to TiB)", factor: bytes };
/// An amount of CPU is parsed into cores.
pub const CORES: Unit = Unit { what: "a number of cores", example: "1.5 or 500m", factor: cores };
pub const NUMBER: Unit =
    Unit { what: "a number", example: "2000 or 0.5", factor: |suffix| suffix.is_empty().then_some(1.0) };

fn seconds(suffix: &str) -> Option<f64> {
    Some(match suffix {
        "ns" => 1e-9,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
        "ms" => 1e-3,
        "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return None,
    })
}

/// Splits `Mi...` or `k...` into its factor and the rest.
fn magnitude(suffix: &str) -> (f64, &str) {
    let Some(power) = suffix.chars().next().and_then(|first| "KMGT".find(first.to_ascii_uppercase())) else {
        return (1.0, suffix);
    };
    match suffix[1..].strip_prefix('i') {
        Some(rest) => (1024f64.powi(power as i32 + 1), rest),
        None => (1000f64.powi(power as i32 + 1), &suffix[1..]),
    }
}

fn bits_per_second(suffix: &str) -> Option<f64> {
    match magnitude(suffix) {
        (factor, "bps" | "bit/s" | "b/s" | "bit") => Some(factor),
        (factor, "B/s") => Some(factor * 8.0),
        _ => None,
    }
}

fn bytes(suffix: &str) -> Option<f64> {
    // A small `b` could mean bits, and a small `m` is milli in Kubernetes.
    let (factor, rest) = magnitude(suffix);
    (matches!(rest, "" | "B") && suffix != "m").then_some(factor)
}

fn cores(suffix: &str) -> Option<f64> {
    match suffix {
        "" => Some(1.0),
        "m" => Some(1e-3),
        _ => None,
    }
}

impl Unit {
    /// The error says what is wrong; [`Unit::fix`] says what to write.
    pub fn parse(&self, text: &str) -> Result<f64, String> {
        let text = text.trim();
        let digits = text.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(text.len());
        let not_this = || format!("`{text}` is not {}", self.what);
        let number: f64 = text[..digits].parse().map_err(|_| not_this())?;
        match text[digits..].trim_start() {
            "" => self.bare(number),
            suffix => (self.factor)(suffix).map(|factor| number * factor).ok_or_else(not_this),
        }
    }

    /// Accepts a number without a suffix if the quantity needs none, or if the number is zero.
    pub fn bare(&self, number: f64) -> Result<f64, String> {
        let factor = (self.factor)("").or((number == 0.0).then_some(1.0));
        factor
            .map(|factor| number * factor)
            .ok_or_else(|| format!("`{number}` needs a unit to be {}", self.what))
    }

    pub fn fix(&self) -> String {
        format!("write it like {}", self.example)
    }
}

/// Parses the lifetime of a certificate or a token.
pub fn parse_lifetime(text: &str) -> Result<std::time::Duration, String> {
    let seconds = DURATION.parse(text).map_err(|error| format!("{error}; write it like 90d"))?;
    let is_sane = (1.0..=36_500.0 * 86_400.0).contains(&seconds);
    is_sane
        .then(|| std::time::Duration::from_secs_f64(seconds))
        .ok_or("it must be from 1s to 36500d".to_owned())
}

/// Parses a duration that is given as a command-line flag.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    const LONGEST_SECONDS: f64 = 366.0 * 86_400.0;
    match DURATION.parse(text).map_err(|error| format!("{error}; {}", DURATION.fix()))? {
        seconds if (1e-9..=LONGEST_SECONDS).contains(&seconds) => {
            Ok(std::time::Duration::from_secs_f64(seconds))
        }
        _ => Err("it must be above 0 and at most a year".to_owned()),
    }
}

/// Shows about three significant digits, but never drops a digit before the point.
pub fn show_number(value: f64) -> String {
    match value.abs() {
        size if size == 0.0 || size >= 99.95 => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub fn show_duration(seconds: f64) -> String {
    match seconds {
        s if s == 0.0 || s >= 1.0 => format!("{} s", show_number(s)),
        s if s >= 1e-3 => format!("{} ms", show_number(s * 1e3)),
        s => format!("{} us", show_number(s * 1e6)),
    }
}

pub fn show_bandwidth(bps: f64) -> String {
    let units = [(1e9, "Gbit/s"), (1e6, "Mbit/s"), (1e3, "kbit/s")];
    let (factor, unit) = units.into_iter().find(|(factor, _)| bps >= *factor).unwrap_or((1.0, "bit/s"));
    format!("{} {unit}", show_number(bps / factor))
}

pub fn show_bytes(bytes: f64) -> String {
    let steps = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match steps.into_iter().find(|(step, _)| bytes >= *step) {
        Some((step, name)) => format!("{} {name}", show_number(bytes / step)),
        None => format!("{bytes:.0} B"),
    }
}

/// Spells a protobuf enum's value for users: `ENFORCEMENT_CGROUP_V1` without its prefix is `cgroup-v1`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_give_the_right_value() {
        let cases = [
            (&DURATION, "75 ms", 0.075),
            (&DURATION, "40 µs", 40e-6),
            (&DURATION, "1e-3s", 0.001),
            (&DURATION, "2min", 120.0),
            (&DURATION, "0", 0.0),
            (&BANDWIDTH, "100 Mbit/s", 1e8),
            (&BANDWIDTH, "64kbps", 64e3),
            (&BANDWIDTH, "1MB/s", 8e6),
            (&SIZE, "400", 400.0),
            (&SIZE, "2MB", 2e6),
            (&SIZE, "1Gi", 1_073_741_824.0),
            (&SIZE, "5KiB", 5120.0),
            (&CORES, "500m", 0.5),
        ];
        for (unit, text, expected) in cases {
            assert!((unit.parse(text).unwrap() - expected).abs() <= expected * 1e-12, "{text}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for (unit, text) in
            [(&DURATION, "75"), (&BANDWIDTH, "100M"), (&SIZE, "1Mb"), (&SIZE, "500m"), (&NUMBER, "1,000")]
        {
            assert!(unit.parse(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn text_that_does_not_start_with_a_number_is_refused(text in "[^0-9.+\\-\\s].{0,8}", number in 0u32..999) {
            for unit in [&DURATION, &BANDWIDTH, &SIZE, &CORES] {
                proptest::prop_assert!(unit.parse(&text).is_err());
                // Whatever follows a number, the answer is an error or a finite value.
                let parsed = unit.parse(&format!("{number} {text}"));
                proptest::prop_assert!(parsed.is_err() || parsed.is_ok_and(f64::is_finite));
            }
        }
    }
}
