//! The step between Arrow IPC bytes and batches, which every handler needs.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
pub type Columns = Vec<(&'static str, ArrayRef)>;
type Transform = fn(&RecordBatch) -> Result<Columns>;

/// Turns each input's rows into output columns.
pub fn map(inputs: &[Vec<u8>], transform: Transform) -> std::result::Result<Vec<Vec<u8>>, String> {
    inputs.iter().map(|input| map_stream(input, transform).map_err(|cause| cause.to_string())).collect()
}

fn map_stream(input: &[u8], transform: Transform) -> Result<Vec<u8>> {
    // An input has one batch, or none if it has no rows in this block.
    let Some(batch) = StreamReader::try_new(input, None)?.next() else { return Ok(Vec::new()) };
    let output = RecordBatch::try_from_iter(transform(&batch?)?)?;
    let mut writer = StreamWriter::try_new(Vec::new(), &output.schema())?;
    writer.write(&output)?;
    Ok(writer.into_inner()?)
}

pub fn column<'a, T: 'static>(batch: &'a RecordBatch, name: &str) -> Result<&'a T> {
    let array = batch.column_by_name(name).and_then(|array| array.as_any().downcast_ref::<T>());
    array.ok_or_else(|| format!("the input has no column \"{name}\" of the expected type").into())
}
