//! Some rows of a part. Fields are read when they are first needed, and only for those rows.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use arrow_array::BooleanArray;
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use nuthatch_model::Type;
use nuthatch_model::wide::NARROW_LIMIT;
use nuthatch_segment::{Bloom, Reader, Scalar, Source};

use crate::eval::Frame;
use crate::pages::Page;
use crate::{Error, Expr, Part, Result, Table, Vector};

pub(crate) struct Selection<'t> {
    table: &'t Table,
    part: &'t Part,
    source: Option<Source>,
    reader: Option<Reader>,
    /// The selected rows lie in this stretch of the part.
    span: Range<usize>,
    /// Which rows of the span are selected, if not all.
    mask: Option<BooleanBuffer>,
    /// The rows that are yet to be counted as read.
    uncounted: Range<usize>,
    frame: Frame,
}

impl<'t> Selection<'t> {
    pub fn new(table: &'t Table, part: &'t Part, span: Range<usize>) -> Self {
        let frame = Frame { rows: span.len(), fields: vec![None; table.layout.fields.len()] };
        Self { table, part, source: None, reader: None, uncounted: span.clone(), span, mask: None, frame }
    }

    /// Narrows it to the rows that pass some terms, unless bloom filters show that none in the whole part does.
    pub fn filtered(mut self, terms: &[&Expr]) -> Result<Option<Self>> {
        let summary = &self.part.summary;
        for &term in terms {
            // Hot rows would have to be loaded whole, which takes longer than searching a page that is at hand.
            let mut probe = |field, bloom: Bloom, value: &[u8]| {
                let is_at_hand = self.part.hash.is_none() && self.page(field).is_some_and(|page| page.is_kept());
                Ok(is_at_hand || bloom.may_contain(self.source()?, value)?)
            };
            if !term.passes_blooms(summary, &mut probe)? {
                if self.span.start == 0 {
                    self.part.count(&self.table.counters.segments_skipped);
                }
                return Ok(None);
            }
        }
        for &term in terms {
            if self.count() > 0 {
                let passed = self.frame([term])?.matches(term)?;
                self.keep(passed);
            }
        }
        Ok(Some(self))
    }

    pub fn count(&self) -> usize {
        self.frame.rows
    }

    /// The rows, which must be some, with the fields of some expressions.
    pub fn frame<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<&Frame> {
        let mut wanted = Expr::fields(exprs);
        wanted.retain(|&field| self.frame.fields[field].is_none());
        if wanted.is_empty() {
            return Ok(&self.frame);
        }
        let mut unread = Vec::new();
        for field in wanted {
            match self.page(field) {
                Some(page) => self.frame.fields[field] = Some(self.read_page(page)?),
                None => unread.push(field),
            }
        }
        if !unread.is_empty() {
            let vectors = self.read(&unread, self.span.clone(), self.mask.clone())?;
            unread.into_iter().zip(vectors).for_each(|(field, vector)| self.frame.fields[field] = Some(vector));
        }
        let read = std::mem::take(&mut self.uncounted);
        match self.part.hash {
            Some(_) => self.table.counters.segments_read.fetch_add(read.contains(&0).into(), Relaxed),
            None => self.table.counters.hot_rows_read.fetch_add(read.len() as u64, Relaxed),
        };
        Ok(&self.frame)
    }

    /// Narrows the selection to those of its rows that are set.
    pub fn keep(&mut self, kept: BooleanBuffer) {
        if kept.count_set_bits() == self.frame.rows {
            return;
        }
        let mask = match &self.mask {
            None => kept.clone(),
            Some(mask) => {
                let mut narrowed = BooleanBufferBuilder::new(mask.len());
                narrowed.append_n(mask.len(), false);
                let rows = mask.set_indices().zip(&kept).filter(|(_, kept)| *kept);
                rows.for_each(|(row, _)| narrowed.set_bit(row, true));
                narrowed.finish()
            }
        };
        let Range { start, end } = set_range(&mask);
        self.span = self.span.start + start..self.span.start + end;
        self.mask = Some(mask.slice(start, end - start));
        self.frame.keep(kept);
    }

    /// The page of a field that has all the selected rows, if there is one.
    fn page(&self, field: usize) -> Option<Page> {
        Page::around(self.part, field, self.table.layout.fields[field].ty, &self.span)
    }

    fn read_page(&mut self, page: Page) -> Result<Vector> {
        let first = self.span.start - page.rows.start;
        let whole = page.get(|page| Ok(self.read(&[page.field], page.rows.clone(), None)?.remove(0)))?;
        let spanned = whole.slice(first, self.span.len());
        Ok(match &self.mask {
            Some(mask) => spanned.filter(&BooleanArray::new(mask.clone(), None)),
            None => spanned,
        })
    }

    /// Decodes some ascending fields, for the rows of a span that a mask has set or else for all.
    fn read(&mut self, fields: &[usize], span: Range<usize>, mask: Option<BooleanBuffer>) -> Result<Vec<Vector>> {
        let arrays_of = |&field: &usize| {
            let (stored, range) = (&self.table.layout.fields[field], &self.part.summary.fields[field].range);
            let is_narrow = |bound: &_| matches!(bound, Scalar::Narrow(value) if value.unsigned_abs() < NARROW_LIMIT);
            let skips_wide = stored.ty == Type::Numeric
                && range.as_ref().is_some_and(|(low, high)| is_narrow(low) && is_narrow(high));
            stored.array..stored.arrays().end - usize::from(skips_wide)
        };
        let ranges: Vec<_> = fields.iter().map(arrays_of).collect();
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => Reader::open(self.source()?.clone())?.keep_dictionaries()?,
        };
        let rows = (span.len() < self.part.rows || mask.is_some()).then(|| {
            let mut rows = BooleanBufferBuilder::new(span.end);
            rows.append_n(span.start, false);
            match &mask {
                Some(mask) => rows.append_buffer(mask),
                None => rows.append_n(span.len(), true),
            }
            rows.finish()
        });
        let positions: Vec<_> = ranges.iter().cloned().flatten().collect();
        let arrays = self.reader.insert(reader).read(&positions, rows.as_ref())?;
        let mut rest = &arrays[..];
        let vector = |(&field, range): (&usize, Range<usize>)| {
            let own = rest.split_off(..range.len()).expect("each array that was asked for is read");
            Vector::of(self.table.layout.fields[field].ty, own)
        };
        Ok(fields.iter().zip(ranges).map(vector).collect())
    }

    fn source(&mut self) -> Result<&Source> {
        let cached = || Some(Source::disk(self.table.cache.open(self.part.hash?)?, self.part.summary.clone()));
        let remote = || {
            let (remote, hash) = self.part.remote.clone().zip(self.part.hash)?;
            Some(Source::remote(remote, hash, self.table.cache.clone(), self.part.summary.clone()))
        };
        let source = self.source.take().or_else(|| self.part.loaded().clone()).or_else(cached).or_else(remote);
        Ok(self.source.insert(source.ok_or(Error::Absent)?))
    }
}

/// From the first bit that is set to the last.
fn set_range(bits: &BooleanBuffer) -> Range<usize> {
    let chunks = bits.bit_chunks();
    let last = chunks.iter_padded().enumerate().filter(|(_, word)| *word != 0).last();
    let end = last.map_or(0, |(at, word)| 64 * at + word.ilog2() as usize + 1);
    bits.set_indices().next().unwrap_or(0)..end
}
