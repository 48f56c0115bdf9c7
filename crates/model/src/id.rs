//! The SHA-256 names of things, each with its own type.

use std::fmt;

use sha2::{Digest, Sha256};

macro_rules! digest {
    ($(#[$doc:meta] $name:ident),* $(,)?) => {$(
        #[$doc]
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; 32]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&const_hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = const_hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                const_hex::decode_to_array(text).map(Self)
            }
        }
    )*};
}

digest! {
    /// Names a nest: every authored file, and the decoders they yield.
    Nid,
    /// Names the decoders of a nest.
    RegistryHash,
    /// Names the stored data of a nest: the feeds of all its tables.
    DataId,
    /// Names the rows of one table, by everything that can change them.
    FeedId,
    /// Names a segment by its bytes.
    SegmentHash,
}

impl SegmentHash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

/// A domain-separated hash of a sequence. Each item carries its length, so no two sequences meet.
pub struct Identity(Sha256);

impl Identity {
    pub fn new(domain: &str) -> Self {
        let mut identity = Self(Sha256::new());
        identity.bytes("nuthatch/1").bytes(domain);
        identity
    }

    pub fn bytes(&mut self, item: impl AsRef<[u8]>) -> &mut Self {
        let item = item.as_ref();
        self.0.update((item.len() as u64).to_be_bytes());
        self.0.update(item);
        self
    }

    pub fn number(&mut self, item: i64) -> &mut Self {
        self.bytes(item.to_be_bytes())
    }

    /// Adds items whose order and repetition mean nothing.
    pub fn set(&mut self, items: impl IntoIterator<Item = [u8; 32]>) -> &mut Self {
        let items: std::collections::BTreeSet<_> = items.into_iter().collect();
        self.bytes(items.into_iter().flatten().collect::<Vec<u8>>())
    }

    pub fn finish(&mut self) -> [u8; 32] {
        self.0.finalize_reset().into()
    }
}
