use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, Decimal128Array, FixedSizeBinaryArray, Int32Array, Int64Array, RecordBatch};
use nuthatch_model::{Layout, Rows, SegmentHash, Timestamps, Type};

use super::*;

fn sample() -> (Layout, Rows) {
    let mut layout = Layout::event(Timestamps::Never);
    layout.push("value", Type::Numeric);
    let rows = || 0..1000_i32;
    let bytes = |width: usize, every: i32| -> ArrayRef {
        let value = |row: i32| SegmentHash::of(&(row / every).to_be_bytes()).0[..width].to_vec();
        Arc::new(FixedSizeBinaryArray::try_from_iter(rows().map(value)).unwrap())
    };
    let narrow: Decimal128Array = rows().map(|row| (row != 7).then_some(i128::from(row) - 1)).collect();
    let arrays: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from_iter_values(rows().map(|row| (row / 10).into()))),
        bytes(32, 10),
        Arc::new(Int32Array::from_iter_values(rows().map(|row| row % 10))),
        Arc::new(Int32Array::from_iter_values(rows().map(|row| row % 10))),
        bytes(32, 1),
        bytes(20, 1000),
        Arc::new(narrow.with_precision_and_scale(38, 0).unwrap()),
        Arc::new(rows().map(|row| (row == 7).then_some([0xff; 32])).collect::<BinaryArray>()),
    ];
    let rows = Rows::new(RecordBatch::try_new(layout.schema(), arrays).unwrap()).unwrap();
    (layout, rows)
}

/// If this fails, a new library or option has changed the bytes, and with them every segment's name.
#[test]
fn the_same_rows_give_the_same_bytes_and_come_back() {
    let (layout, rows) = sample();
    let file = encode(&layout, std::slice::from_ref(&rows));
    assert_eq!(
        SegmentHash::of(&file.bytes).to_string(),
        "77d20c30d2b2049c253850cba2b23118d5e0211e6610339523d6c3bee0952a51"
    );
    let (head, tail) = rows.split(32);
    let split = encode(&layout, &[head.unwrap(), tail.unwrap()]);
    assert_eq!((&split.bytes, &split.summary, split.weight), (&file.bytes, &file.summary, file.weight));
    assert_eq!(Reader::rows(&layout, &file.summary, file.bytes).unwrap(), rows);
}

#[test]
fn a_summary_is_exact_and_its_blooms_miss_nothing() {
    let (layout, rows) = sample();
    let file = encode(&layout, std::slice::from_ref(&rows));
    let summary = Summary::from_bytes(&file.summary).unwrap();
    let most: num_bigint::BigInt = (num_bigint::BigInt::from(1) << 256) - 1;
    assert_eq!(summary.fields[6].range, Some((Scalar::Narrow(-1), Scalar::Wide(most.clone()))));
    assert_eq!(summary.fields[6].sum, Some(Scalar::Wide(most + 498_500 - 6)));

    let (bloom, source) = (summary.fields[4].bloom.unwrap(), Source::memory(file.bytes, &summary).unwrap());
    let passes = |row: &i32| bloom.may_contain(&source, &SegmentHash::of(&row.to_be_bytes()).0).unwrap();
    assert_eq!((0..1000).filter(passes).count(), 1000);
    assert!((1000..2000).filter(passes).count() < 30);
}

#[test]
fn the_cache_stays_within_its_size() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache { folder: folder.path().join("segments"), capacity_bytes: 1000 };
    for i in 0..50 {
        cache.keep(SegmentHash([i; 32]), &[i; 90]);
        assert!(cache.open(SegmentHash([i; 32])).is_some());
        assert!(std::fs::read_dir(&cache.folder).unwrap().count() <= 11);
    }
}

#[test]
fn a_summary_follows_from_the_bytes_alone() {
    let (mut layout, rows) = sample();
    let file = encode(&layout, std::slice::from_ref(&rows));
    let found = inspect(&layout, file.bytes.clone()).unwrap();
    assert_eq!((found.first_block, found.last_block, found.rows, found.summary), (0, 99, 1000, file.summary));
    assert!(inspect(&layout, file.bytes.slice(..100)).is_err());
    layout.push("more", Type::Bool);
    assert!(inspect(&layout, file.bytes).is_err());
}

/// Read as it stands, this would overflow the stack.
#[test]
fn a_deeply_nested_schema_is_refused() {
    let (start, group) = ([0x15_u8, 2, 0x19, 0xfc, 0x80, 0x80, 0x10], [0x35_u8, 0, 0x18, 1, b'a', 0x15, 2, 0]);
    let mut file = [start.to_vec(), group.repeat(1 << 18)].concat();
    let length = file.len() as u32;
    file.extend(length.to_le_bytes().iter().chain(b"PAR1"));
    assert!(inspect(&sample().0, file.into()).unwrap_err().to_string().contains("not a segment"));
}

#[test]
fn a_file_is_measured_by_what_it_unpacks_to() {
    let (mut layout, rows) = sample();
    layout.push("text", Type::Text);
    let text: ArrayRef = Arc::new(arrow_array::StringArray::from(vec!["x".repeat(1000); 1000]));
    let batch = RecordBatch::try_new(layout.schema(), [rows.batch().columns(), &[text][..]].concat()).unwrap();
    let bytes = encode(&layout, &[Rows::new(batch).unwrap()]).bytes;
    assert!(bytes.len() < 100_000 && vet::open(&layout, &bytes, 2_000_000).is_ok());
    assert!(vet::open(&layout, &bytes, 1_000_000).is_err());

    // The first page now claims a gigabyte.
    let mut claim = bytes.to_vec();
    claim[7..12].copy_from_slice(&[0x80, 0x80, 0x80, 0x80, 0x08]);
    assert!(vet::open(&layout, &bytes::Bytes::from(claim), 2_000_000).is_err());
}

#[test]
fn ranges_are_fetched_once_and_checked() {
    struct Counting(bytes::Bytes, std::sync::Mutex<u64>);
    impl Remote for Counting {
        fn fetch(
            &self,
            _: SegmentHash,
            ranges: Vec<std::ops::Range<u64>>,
        ) -> std::result::Result<Vec<bytes::Bytes>, String> {
            *self.1.lock().unwrap() += ranges.iter().map(|range| range.end - range.start).sum::<u64>();
            Ok(ranges.into_iter().map(|range| self.0.slice(range.start as usize..range.end as usize)).collect())
        }
    }
    let (layout, rows) = sample();
    let (file, folder) = (encode(&layout, std::slice::from_ref(&rows)), tempfile::tempdir().unwrap());
    let cache = Cache { folder: folder.path().join("segments"), capacity_bytes: 1 << 20 };
    let read = |bytes: &[u8], name: u8| {
        let remote = Arc::new(Counting(bytes.to_vec().into(), 0.into()));
        let summary = Arc::new(Summary::from_bytes(&file.summary).unwrap());
        let source = Source::remote(remote.clone(), SegmentHash([name; 32]), cache.clone(), summary);
        let arrays = Reader::open(source).and_then(|reader| reader.read(&[0, 4], None)).ok();
        (arrays, *remote.1.lock().unwrap())
    };
    let expected = Some([0, 4].map(|array| rows.batch().column(array).clone()).to_vec());
    assert_eq!(read(&file.bytes, 1), (expected.clone(), file.bytes.len() as u64));
    assert_eq!(read(&file.bytes, 1), (expected, 0));
    let mut damaged = file.bytes.to_vec();
    damaged[20_000] ^= 1;
    assert_eq!(read(&damaged, 2).0, None);
}
