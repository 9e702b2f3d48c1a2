//! Stands for a program that a team already runs. Events fall due at the rate in the file that it is
//! given, each takes a millisecond of CPU, and a Prometheus page on the port that it prints has their latency.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::TcpListener,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};

const BOUNDS: [f64; 9] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, f64::INFINITY];
static COUNTS: [AtomicU64; BOUNDS.len()] = [const { AtomicU64::new(0) }; BOUNDS.len()];
static WAITING: AtomicU64 = AtomicU64::new(0);

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn work(rate_file: &str) -> ! {
    let (mut due, mut next, mut rate) = (VecDeque::new(), Instant::now(), 1.0);
    loop {
        rate = std::fs::read_to_string(rate_file).ok().and_then(|text| text.parse().ok()).unwrap_or(rate);
        while next <= Instant::now() {
            due.push_back(next);
            next += Duration::from_secs_f64(1.0 / rate);
        }
        WAITING.store(due.len() as u64, Relaxed);
        let Some(born) = due.pop_front() else {
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            continue;
        };
        let until = cpu_seconds() + 1e-3;
        while cpu_seconds() < until {}
        let buckets = BOUNDS.iter().zip(&COUNTS).filter(|(bound, _)| born.elapsed().as_secs_f64() <= **bound);
        buckets.rev().for_each(|(_, count)| _ = count.fetch_add(1, Relaxed));
    }
}

fn page() -> String {
    let bucket = |(bound, count): (&f64, &AtomicU64)| {
        let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".to_owned() };
        format!("job_seconds_bucket{{le=\"{bound}\"}} {}\n", count.load(Relaxed))
    };
    BOUNDS.iter().zip(&COUNTS).map(bucket).collect::<String>()
        + &format!("jobs_waiting {}\n", WAITING.load(Relaxed))
}

fn main() -> io::Result<()> {
    let (listener, rate_file) =
        (TcpListener::bind("127.0.0.1:0")?, std::env::args().nth(1).unwrap_or_default());
    println!("{}", listener.local_addr()?);
    std::thread::spawn(move || work(&rate_file));
    for mut socket in listener.incoming().flatten() {
        let _ = socket.read(&mut [0; 4096]).and_then(|_| write!(socket, "HTTP/1.0 200 OK\r\n\r\n{}", page()));
    }
    Ok(())
}
