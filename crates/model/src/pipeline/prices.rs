//! What providers bill for the messages between edge sites and their clouds.

use weir_proto::v1::{self as pb, Tariff};

use crate::{basics::problem::Problems, scenario::SECONDS_PER_MONTH};

pub const TARIFFS: [(&str, Tariff); 3] = [
    ("aws-iot-core", Tariff::AwsIotCore),
    ("azure-iot-hub", Tariff::AzureIotHub),
    ("azure-iot-hub-basic", Tariff::AzureIotHubBasic),
];

/// One unit of each of Azure IoT Hub's three sizes takes this many messages a day.
const UNIT_MESSAGES: [f64; 3] = [400e3, 6e6, 300e6];
/// It costs this many US dollars a month.
const STANDARD_UNIT_USD: [f64; 3] = [25.0, 250.0, 2500.0];
const BASIC_UNIT_USD: [f64; 3] = [10.0, 50.0, 500.0];

#[derive(Clone, Copy, Debug)]
pub struct Prices {
    million_messages: f64,
    million_connection_minutes: f64,
    message_size_bytes: f64,
    unit_usd: Option<[f64; 3]>,
    other_messages_per_second: f64,
}

/// Returns the prices of a live fleet, in which what nobody has declared costs nothing.
pub fn as_declared(prices: Option<pb::Prices>) -> pb::Prices {
    let mut prices = prices.unwrap_or_default();
    if prices.tariff() == Tariff::Unspecified {
        prices.million_messages.get_or_insert(0.0);
        prices.million_connection_minutes.get_or_insert(0.0);
    }
    prices
}

impl Prices {
    pub fn check(prices: Option<pb::Prices>, problems: &mut Problems) -> Prices {
        let given = prices.unwrap_or_default();
        let unit_usd = match Tariff::try_from(given.tariff) {
            Ok(Tariff::Unspecified | Tariff::AwsIotCore) => None,
            Ok(Tariff::AzureIotHub) => Some(STANDARD_UNIT_USD),
            Ok(Tariff::AzureIotHubBasic) => Some(BASIC_UNIT_USD),
            Err(_) => {
                problems.add("prices.tariff", "this release does not have that tariff", "leave it out");
                None
            }
        };
        let (messages, minutes, size) =
            if unit_usd.is_some() { (0.0, 0.0, 4096.0) } else { (1.0, 0.08, 5120.0) };
        let mut amount = |field, value: f64| problems.non_negative("prices", field, value);
        Prices {
            million_messages: amount("million_messages", given.million_messages.unwrap_or(messages)),
            million_connection_minutes: amount(
                "million_connection_minutes",
                given.million_connection_minutes.unwrap_or(minutes),
            ),
            other_messages_per_second: amount("other_messages_per_second", given.other_messages_per_second),
            message_size_bytes: problems.positive(
                "prices",
                "message_size_bytes",
                given.message_size_bytes.unwrap_or(size),
            ),
            unit_usd,
        }
    }

    pub fn messages_per_second(&self, events_per_second: f64, size_bytes: f64) -> f64 {
        events_per_second * (size_bytes / self.message_size_bytes - 1e-9).ceil().max(1.0)
    }

    /// Returns what one stream costs a month by its messages and its connection.
    pub fn for_stream(&self, messages_per_second: f64) -> f64 {
        let messages = messages_per_second * SECONDS_PER_MONTH * self.million_messages;
        (messages + SECONDS_PER_MONTH / 60.0 * self.million_connection_minutes) / 1e6
    }

    pub fn has_tiers(&self) -> bool {
        self.unit_usd.is_some()
    }

    /// Returns what the messages of all streams together add to a hub's bill each month.
    pub fn for_hub(&self, messages_per_second: f64) -> f64 {
        let Some(unit_usd) = self.unit_usd else { return 0.0 };
        // A hub's units are all of one size. The margin keeps rounding from buying one more.
        let bill = |rate: f64| {
            let of_size =
                |(usd, messages): (&f64, f64)| usd * ((rate * 86_400.0 - 1e-3) / messages).ceil().max(0.0);
            unit_usd.iter().zip(UNIT_MESSAGES).map(of_size).fold(f64::INFINITY, f64::min)
        };
        bill(self.other_messages_per_second + messages_per_second) - bill(self.other_messages_per_second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(prices: pb::Prices) -> Prices {
        Prices::check(Some(prices), &mut Problems::default())
    }

    #[test]
    fn a_hub_is_billed_for_the_cheapest_units_of_one_size() {
        let mut azure = pb::Prices { tariff: Tariff::AzureIotHub.into(), ..Default::default() };
        let bills = [0.0, 1.0, 400e3, 400_001.0, 5e6, 7e6, 100e6, 301e6]
            .map(|daily| checked(azure).for_hub(daily / 86_400.0));
        assert_eq!(bills, [0.0, 25.0, 25.0, 50.0, 250.0, 450.0, 2500.0, 5000.0]);
        assert_eq!(
            (checked(azure).messages_per_second(10.0, 4097.0), checked(azure).for_stream(10.0)),
            (20.0, 0.0)
        );
        azure.other_messages_per_second = 1.0;
        assert_eq!([1.0, 4.0].map(|rate| checked(azure).for_hub(rate)), [0.0, 25.0]);
    }

    #[test]
    fn a_live_fleet_pays_only_what_was_declared() {
        assert_eq!(checked(as_declared(None)).for_stream(1000.0), 0.0);
        let some = pb::Prices { million_messages: Some(2.0), ..Default::default() };
        assert_eq!(checked(as_declared(Some(some))).for_stream(1000.0), 5184.0);
        let aws = pb::Prices { tariff: Tariff::AwsIotCore.into(), ..Default::default() };
        assert_eq!(checked(as_declared(Some(aws))).for_stream(1000.0), 2592.003456);
    }
}
