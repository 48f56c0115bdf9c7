//! Reads chosen fields and rows of a file.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;
use nuthatch_model::{Layout, Rows};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::basic::Encoding;
use parquet::file::metadata::{PageIndexPolicy, ParquetStatisticsPolicy};

use crate::{Error, Result, Source, Summary};

pub struct Reader {
    source: Source,
    pub(crate) metadata: ArrowReaderMetadata,
}

impl Reader {
    pub fn open(source: Source) -> Result<Self> {
        source.announce_footer()?;
        let options = ArrowReaderOptions::new()
            .with_offset_index_policy(PageIndexPolicy::Required)
            .with_encoding_stats_as_mask(true)
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
        Ok(Self { metadata: ArrowReaderMetadata::load(&source, options).map_err(Error::from)?, source })
    }

    /// Makes dictionary-encoded bytes of one length come as dictionary arrays, so that work on them
    /// can be done once for each distinct value. Such an array never has NULLs.
    pub fn keep_dictionaries(self) -> Result<Self> {
        let chunks = self.metadata.metadata().row_group(0).columns();
        let fields = self.metadata.schema().fields().iter().zip(chunks).map(|(field, chunk)| {
            let is_coded =
                chunk.page_encoding_stats_mask().is_some_and(|pages| pages.is_only(Encoding::RLE_DICTIONARY));
            match field.data_type() {
                ty @ DataType::FixedSizeBinary(_) if is_coded && !field.is_nullable() => Arc::new(
                    Field::clone(field).with_data_type(DataType::Dictionary(DataType::Int32.into(), ty.clone().into())),
                ),
                _ => field.clone(),
            }
        });
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
        Ok(Self {
            metadata: ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options).map_err(Error::from)?,
            ..self
        })
    }

    /// Every row of a file that is in memory.
    pub fn rows(layout: &Layout, summary: &[u8], bytes: Bytes) -> Result<Rows> {
        let reader = Self::open(Source::memory(bytes, &Summary::from_bytes(summary)?)?)?;
        let schema = layout.schema();
        let arrays = reader.read(&(0..schema.fields().len()).collect::<Vec<_>>(), None)?;
        let batch = RecordBatch::try_new(schema, arrays).map_err(Error::from)?;
        Rows::new(batch).ok_or_else(|| Error::from("the file has no rows"))
    }

    /// The arrays at some ascending positions, for the rows that are set in `rows` or else for all.
    pub fn read(&self, arrays: &[usize], rows: Option<&BooleanBuffer>) -> Result<Vec<ArrayRef>> {
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.source.clone(), self.metadata.clone())
                .with_projection(ProjectionMask::leaves(self.metadata.parquet_schema(), arrays.iter().copied()));
        let mut count = self.metadata.metadata().file_metadata().num_rows() as usize;
        let selection = rows.map(|rows| RowSelection::from_filters(&[BooleanArray::new(rows.clone(), None)]));
        self.source.announce(arrays.iter().flat_map(|&array| self.ranges(array, selection.as_ref())))?;
        if let Some((rows, selection)) = rows.zip(selection) {
            count = rows.count_set_bits();
            builder = builder.with_row_selection(selection);
        }
        let batch =
            builder.with_batch_size(count).build().map_err(Error::from)?.next().transpose().map_err(Error::from)?;
        match batch {
            Some(batch) if batch.num_rows() == count => Ok(batch.into_parts().1),
            _ => Err(Error::from("the file has fewer rows than it says")),
        }
    }

    /// The bytes of an array that some rows need: its dictionary and their pages.
    fn ranges(&self, array: usize, selection: Option<&RowSelection>) -> Vec<Range<u64>> {
        let metadata = self.metadata.metadata();
        let ((start, length), index) =
            (metadata.row_group(0).column(array).byte_range(), metadata.page_index_for_row_group(0));
        let Some((selection, pages)) = selection.zip(index.page_locations(array)) else {
            return std::iter::once(start..start + length).collect();
        };
        let dictionary = pages.first().map(|first| start..first.offset as u64).filter(|range| !range.is_empty());
        dictionary.into_iter().chain(selection.scan_ranges(pages)).collect()
    }
}
