//! Tells whether a key's readings cover the whole of a window.

use prost::Message;

/// This says how the readings of a pane or a window are spread. It is a stored format.
#[derive(Clone, Copy, Message)]
pub struct Span {
    #[prost(sint64, tag = "1")]
    first: i64,
    #[prost(sint64, tag = "2")]
    pub last: i64,
    #[prost(int64, tag = "3")]
    longest_gap: i64,
    #[prost(int64, tag = "4")]
    pub readings: i64,
}

impl Span {
    pub fn at(position: i64) -> Span {
        Span { first: position, last: position, longest_gap: 0, readings: 1 }
    }

    pub fn with(self, other: Span) -> Span {
        let between = self.first.max(other.first) - self.last.min(other.last);
        Span {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            longest_gap: self.longest_gap.max(other.longest_gap).max(between),
            readings: self.readings + other.readings,
        }
    }

    /// `goes_on` says whether the key has had readings just before the window, and after it.
    pub fn is_partial(&self, (start, end): (i64, i64), goes_on: [bool; 2], max_gap: Option<i64>) -> bool {
        let ([head, tail], length) = ([self.first - start, end - self.last], self.last - self.first);
        if let Some(max_gap) = max_gap {
            return self.longest_gap.max(head).max(tail) > max_gap;
        }
        let spacing = match self.readings {
            ..=1 => return goes_on != [true; 2],
            2 => length,
            readings => (length - self.longest_gap) / (readings - 2),
        };
        let allowed = (2 * spacing).max((end - start) / 10);
        let reaches_start = head < spacing.max(1) || (goes_on[0] && head <= allowed);
        let reaches_end = 2 * tail <= 3 * spacing || (goes_on[1] && tail <= allowed);
        !reaches_start || !reaches_end || self.longest_gap > allowed
    }
}
