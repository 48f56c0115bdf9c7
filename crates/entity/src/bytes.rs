//! The one type that flows through a circuit. dbsp copies each key and value many times, so short
//! ones are kept off the heap.

use rkyv::ser::{ScratchSpace, Serializer};
use rkyv::vec::{ArchivedVec, VecResolver};
use smallvec::SmallVec;

/// A hash fits, with a number or two.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bytes(SmallVec<u8, 48>);

dbsp::never_none!(Bytes);
dbsp::never_roaring_filter!(Bytes);

impl Bytes {
    pub fn concat(parts: &[&[u8]]) -> Self {
        let mut bytes = SmallVec::new();
        parts.iter().for_each(|part| bytes.extend_from_slice_copy(part));
        Self(bytes)
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self::concat(&[bytes])
    }
}

/// The derived `Clone` and `Ord` would go byte by byte.
impl Clone for Bytes {
    fn clone(&self) -> Self {
        self[..].into()
    }
}

impl Ord for Bytes {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self[..].cmp(other)
    }
}

impl PartialOrd for Bytes {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl dbsp::dynamic::OrdRepr<Bytes> for ArchivedVec<u8> {
    fn ord_cmp(&self, other: &Bytes) -> std::cmp::Ordering {
        self.as_slice().cmp(other)
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::borrow::Borrow<[u8]> for Bytes {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl size_of::SizeOf for Bytes {
    fn size_of_children(&self, context: &mut size_of::Context) {
        context.add(if self.0.spilled() { self.0.capacity() } else { 0 });
    }
}

impl rkyv::Archive for Bytes {
    type Archived = ArchivedVec<u8>;
    type Resolver = VecResolver;

    unsafe fn resolve(&self, position: usize, resolver: VecResolver, out: *mut Self::Archived) {
        // SAFETY: the caller's promises are the same.
        unsafe { ArchivedVec::resolve_from_len(self.len(), position, resolver, out) }
    }
}

impl<S: ScratchSpace + Serializer + ?Sized> rkyv::Serialize<S> for Bytes {
    fn serialize(&self, out: &mut S) -> Result<VecResolver, S::Error> {
        // SAFETY: a byte is archived as itself.
        unsafe { ArchivedVec::<u8>::serialize_copy_from_slice(&self[..], out) }
    }
}

impl<D: rkyv::Fallible + ?Sized> rkyv::Deserialize<Bytes, D> for ArchivedVec<u8> {
    fn deserialize(&self, _: &mut D) -> Result<Bytes, D::Error> {
        Ok(self.as_slice().into())
    }
}
