//! Prometheus metrics: what a program counts as it happens, and what it reads off when it is scraped.

use std::{collections::BTreeMap, fmt, sync::LazyLock};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{MetricType, counter, family::Family, gauge::ConstGauge, histogram},
    registry::Registry,
};

const BUCKETS_SECONDS: [f64; 12] = [0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

pub type Labels<'a> = &'a [(&'static str, &'a str)];
type OwnedLabels = Vec<(&'static str, String)>;

fn owned(labels: Labels) -> OwnedLabels {
    labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()
}

pub struct Counter(Family<OwnedLabels, counter::Counter>);

impl Counter {
    /// Make each once. `_total` is added to its name.
    pub fn new(name: &str, help: &str) -> Counter {
        let family = Family::default();
        REGISTRY.lock().register(name, help, family.clone());
        Counter(family)
    }

    pub fn add(&self, labels: Labels, count: u64) {
        self.0.get_or_create(&owned(labels)).inc_by(count);
    }
}

/// Of durations.
pub struct Histogram(Family<OwnedLabels, histogram::Histogram>);

impl Histogram {
    /// Make each once.
    pub fn new(name: &str, help: &str) -> Histogram {
        let family: Family<_, _> =
            Family::new_with_constructor(|| histogram::Histogram::new(BUCKETS_SECONDS));
        REGISTRY.lock().register(name, help, family.clone());
        Histogram(family)
    }

    pub fn observe(&self, labels: Labels, seconds: f64) {
        self.0.get_or_create(&owned(labels)).observe(seconds);
    }
}

/// The values of one scrape, by name and help. What has gone is thus no longer reported.
#[derive(Debug, Default)]
pub struct Readings(BTreeMap<(&'static str, &'static str), Vec<(OwnedLabels, f64)>>);

impl Readings {
    /// A name that ends in `_total` is a counter's, and any other a gauge's. What is unknown is left out.
    pub fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        value: impl Into<Option<f64>>,
    ) {
        if let Some(value) = value.into() {
            self.0.entry((name, help)).or_default().push((owned(labels), value));
        }
    }

    /// With all that has been counted, in the OpenMetrics text format.
    pub(crate) fn encode(mut self) -> Result<String, fmt::Error> {
        self.add("weir_build_info", "The release", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        let cpu = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let cpu_seconds = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
        self.add("process_cpu_seconds_total", "CPU time used", &[], cpu_seconds);
        self.add("process_resident_memory_bytes", "Memory in use", &[], resident_bytes());
        let (mut read, mut page) = (Registry::default(), String::new());
        read.register_collector(Box::new(self));
        text::encode_registry(&mut page, &REGISTRY.lock())?;
        text::encode(&mut page, &read).map(|()| page)
    }
}

fn resident_bytes() -> Option<f64> {
    let pages: f64 = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}

impl Collector for Readings {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for ((name, help), series) in &self.0 {
            let counted = name.strip_suffix("_total");
            let kind = if counted.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(counted.unwrap_or(name), help, None, kind)?;
            for (labels, value) in series {
                let one = family.encode_family(labels)?;
                match counted {
                    Some(_) => counter::ConstCounter::new(*value).encode(one)?,
                    None => ConstGauge::new(*value).encode(one)?,
                }
            }
        }
        Ok(())
    }
}
