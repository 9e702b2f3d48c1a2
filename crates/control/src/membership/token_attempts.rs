//! Limits how often one address may try enrolment tokens that turn out wrong.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
};

const ATTEMPTS_AT_ONCE: f64 = 10.0;
const SECONDS_PER_ATTEMPT: f64 = 6.0;
const MOST_ADDRESSES: usize = 10_000;

/// Each address maps to the time, in seconds, when all its wrong attempts will have been forgiven. Once the
/// map is full, further addresses share the key `None`.
#[derive(Default)]
pub struct TokenAttempts(HashMap<Option<IpAddr>, f64>);

impl TokenAttempts {
    fn key(&self, address: Option<IpAddr>) -> Option<IpAddr> {
        // One host may well have a whole /64.
        let network = address.map(|address| match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        });
        network.filter(|_| self.0.len() < MOST_ADDRESSES || self.0.contains_key(&network))
    }

    pub fn allows(&self, address: Option<IpAddr>, now: f64) -> bool {
        self.0
            .get(&self.key(address))
            .is_none_or(|until| until - now <= (ATTEMPTS_AT_ONCE - 1.0) * SECONDS_PER_ATTEMPT)
    }

    pub fn note_wrong(&mut self, address: Option<IpAddr>, now: f64) {
        self.0.retain(|_, until| *until > now);
        *self.0.entry(self.key(address)).or_insert(now) += SECONDS_PER_ATTEMPT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gets_ten_wrong_tries_and_then_one_every_six_seconds() {
        let (mut attempts, at) = (TokenAttempts::default(), |address: &str| address.parse().ok());
        for host in 0..10 {
            let address = at(&format!("2001:db8::{host}"));
            assert!(attempts.allows(address, 100.0));
            attempts.note_wrong(address, 100.0);
        }
        assert_eq!([105.9, 106.0].map(|now| attempts.allows(at("2001:db8::ff"), now)), [false, true]);
        assert!(attempts.allows(at("2001:db8:0:1::1"), 100.0) && attempts.allows(at("192.0.2.1"), 100.0));
    }
}
