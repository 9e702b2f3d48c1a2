//! Names and quantities that must not be taken for one another.

use std::{
    borrow::Borrow,
    fmt,
    iter::Sum,
    ops::{Add, Deref, Sub},
};

use ref_cast::RefCast;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, RefCast)]
        #[repr(transparent)]
        pub struct $name(String);

        impl $name {
            /// Reads a field of a message as such a name, without copying it.
            pub fn of(field: &String) -> &$name {
                $name::ref_cast(field)
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        // A map can be searched by plain text, but not by a name of another type.
        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<String> for $name {
            fn borrow(&self) -> &String {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl From<String> for $name {
            fn from(name: String) -> $name {
                $name(name)
            }
        }

        impl From<&str> for $name {
            fn from(name: &str) -> $name {
                $name(name.to_owned())
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> String {
                name.0
            }
        }

        impl PartialEq<String> for $name {
            fn eq(&self, other: &String) -> bool {
                self.0 == *other
            }
        }

        impl PartialEq<$name> for String {
            fn eq(&self, other: &$name) -> bool {
                *self == other.0
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, other: &&str) -> bool {
                self.0 == *other
            }
        }
    };
}

name!(NodeName);
name!(OperatorName);
name!(
    /// This names a pipeline, or one site's instance of it as `PIPELINE@SITE`.
    PipelineName
);

impl PipelineName {
    /// Returns the name under which a pipeline or an instance was applied.
    pub fn applied_as(&self) -> PipelineName {
        self.split('@').next().unwrap_or(self).into()
    }
}

/// An operator's epoch rises with every change of its owner, which fences the owners before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

/// A thousand millicores are one core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Millicores(pub u32);

/// A sum saturates, since the amounts come from agents.
impl Add for Millicores {
    type Output = Millicores;

    fn add(self, other: Millicores) -> Millicores {
        Millicores(self.0.saturating_add(other.0))
    }
}

/// A difference stops at zero.
impl Sub for Millicores {
    type Output = Millicores;

    fn sub(self, other: Millicores) -> Millicores {
        Millicores(self.0.saturating_sub(other.0))
    }
}

impl Sum for Millicores {
    fn sum<I: Iterator<Item = Millicores>>(amounts: I) -> Millicores {
        amounts.fold(Millicores(0), Add::add)
    }
}
