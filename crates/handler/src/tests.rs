use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{
    Array, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Int32Array, Int64Array, RecordBatch,
    StringArray,
};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use nuthatch_model::{Timestamps, Type};

use super::*;

/// Where the parameters of [`layout`] start, among its fields and its arrays.
const PARAMETERS: usize = 6;

fn layout() -> Layout {
    let mut layout = Layout::event(Timestamps::Never);
    for (name, ty) in [("flag", Type::Bool), ("memo", Type::Text), ("value", Type::Numeric)] {
        layout.push(name, ty);
    }
    layout
}

/// A row for each block and log index, with values that follow from the log index.
fn logs(positions: &[(i64, i32)]) -> Rows {
    let each = || positions.iter().map(|position| position.1);
    let fixed = |width: usize| FixedSizeBinaryArray::try_from_iter(each().map(|i| vec![i as u8; width])).unwrap();
    let narrow: Decimal128Array = each().map(|i| (i % 3 != 0).then_some(-i128::from(i))).collect();
    let wide: BinaryArray = each().map(|i| (i % 3 == 0).then_some([0xee_u8; 32])).collect();
    let arrays: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from_iter_values(positions.iter().map(|position| position.0))),
        Arc::new(fixed(32)),
        Arc::new(Int32Array::from_iter_values(each())),
        Arc::new(Int32Array::from_iter_values(each())),
        Arc::new(fixed(32)),
        Arc::new(fixed(20)),
        Arc::new(BooleanArray::from(each().map(|i| i % 2 == 1).collect::<Vec<_>>())),
        Arc::new(StringArray::from_iter_values(each().map(|i| format!("\u{10FE00}{i}")))),
        Arc::new(narrow.with_precision_and_scale(38, 0).unwrap()),
        Arc::new(wide),
    ];
    Rows::new(RecordBatch::try_new(layout().schema(), arrays).unwrap()).unwrap()
}

fn handler(component: &[u8], capabilities: Capabilities) -> Handler {
    Handler::new(component, capabilities, &layout().fields[PARAMETERS..]).unwrap()
}

fn stream(columns: Vec<(&str, ArrayRef)>) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

/// What the host makes of `bytes` as the output for a block of one row.
fn collect(declared: &Layout, bytes: Vec<u8>) -> Result<Output, String> {
    let rows = logs(&[(1, 0)]);
    let mut inputs = [Input::new(&layout(), Some(&rows))?];
    inputs[0].encode(1);
    let mut collector = Collector::new(declared);
    collector.add(&inputs, &[bytes])?;
    collector.finish(&inputs)
}

fn collect_value(ty: Type, name: &str, row: i32, value: impl Array + 'static) -> Result<Output, String> {
    let mut declared = Layout::default();
    declared.push("x", ty);
    let (row, value): (ArrayRef, ArrayRef) = (Arc::new(Int32Array::from(vec![row])), Arc::new(value));
    collect(&declared, stream(vec![("_row", row), (name, value)]))
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn pass_through_returns_every_input_in_chain_order() {
    let (layout, left, right) = (layout(), logs(&[(1, 0), (1, 2), (4, 5)]), logs(&[(1, 1), (2, 3)]));
    let inputs = [(&layout, Some(&left)), (&layout, None), (&layout, Some(&right))];
    let output = handler(&components::pass_through(), Capabilities::default()).run(&inputs).unwrap();
    assert_eq!(output.sources, [(0, 0), (2, 0), (0, 1), (2, 1), (0, 2)]);
    let merged = logs(&[(1, 0), (1, 1), (1, 2), (2, 3), (4, 5)]);
    assert_eq!(output.arrays, merged.batch().columns()[PARAMETERS..]);
}

#[test]
fn a_block_is_the_same_valid_stream_whatever_surrounds_it() {
    let (alone, among) = (logs(&[(2, 1), (2, 2)]), logs(&[(1, 3), (2, 1), (2, 2), (3, 5), (3, 6)]));
    let mut input = Input::new(&layout(), Some(&among)).unwrap();
    input.encode(1);
    let bytes = input.encode(2);
    assert_eq!(bytes, Input::new(&layout(), Some(&alone)).unwrap().encode(2));
    let batch = StreamReader::try_new(bytes.as_slice(), None).unwrap().next().unwrap().unwrap();
    assert_eq!(&batch.columns()[1..], alone.batch().columns());
}

#[test]
fn nothing_is_left_from_an_earlier_block() {
    let once = "(if (i32.load (i32.const 12)) (then unreachable)) (i32.store (i32.const 12) (i32.const 1))";
    let rows = logs(&[(1, 0), (2, 1), (3, 2)]);
    let output = handler(&components::running(once), Capabilities::default()).run(&[(&layout(), Some(&rows))]);
    assert_eq!(output.unwrap().sources.len(), 3);
}

#[test]
fn a_runaway_guest_is_an_error() {
    let rows = logs(&[(7, 0)]);
    for (component, expected) in [
        (components::trap(), "at block 7, the handler trapped"),
        (components::endless_loop(), "ran out of fuel"),
        (components::memory_hog(), "256 MB of memory"),
        (components::running("(drop (call $handle (i32.const 0) (i32.const 0)))"), "call stack exhausted"),
        (components::running("(drop (i32.load (i32.const -4)))"), "out of bounds"),
        (components::running("(local.set $count (i32.const 0x7fffffff))"), "out of bounds"),
    ] {
        assert_fails(handler(&component, Capabilities::default()).run(&[(&layout(), Some(&rows))]), expected);
    }
}

#[test]
fn only_a_returned_error_may_pass() {
    let (layout, rows) = (layout(), logs(&[(7, 0)]));
    let empty_error = "(i32.store (i32.const 0) (i32.const 1)) (return (i32.const 0))";
    for (code, may_pass) in [(empty_error, true), ("unreachable", false)] {
        let handler = handler(&components::running(code), Capabilities::default());
        let failure = handler.annotate(&[(&layout, Some(&rows))], &mut BTreeMap::new()).unwrap_err();
        assert_eq!(failure.may_pass, may_pass, "{}", failure.cause);
    }
}

#[test]
fn imports_need_their_grants() {
    let none = Capabilities::default();
    assert_fails(check(&components::imports_http(), &none), "without the capability \"http\"");
    assert_fails(check(&components::remembers(), &none), "without the capability \"key_value\"");
    assert_fails(check(&wat::parse_str("(component)").unwrap(), &none), "does not export");
    assert_fails(check(&wat::parse_str("(module)").unwrap(), &none), "core module");
    assert_fails(check(&wat::parse_str("(component (import \"f\" (func)))").unwrap(), &none), "no handler can have");
    let granted =
        handler(&components::imports_http(), Capabilities { http: vec!["labels.example".to_owned()], ..none });
    assert_fails(granted.run(&[]), "only produce annotations");
}

#[test]
fn state_is_kept_only_from_a_run_that_succeeds() {
    let (layout, rows) = (layout(), logs(&[(1, 0), (2, 1)]));
    let (inputs, mut state) = ([(&layout, Some(&rows))], BTreeMap::new());
    let granted = Capabilities { key_value: true, ..Capabilities::default() };
    let absent = [Field { name: "absent".to_owned(), ty: Type::Bool, nullable: true, array: 0 }];
    let failing = Handler::new(&components::remembers(), granted.clone(), &absent).unwrap();
    assert_fails(failing.annotate(&inputs, &mut state).map_err(|failure| failure.cause), "has no column \"absent\"");
    assert!(state.is_empty());
    handler(&components::remembers(), granted).annotate(&inputs, &mut state).unwrap();
    assert_eq!(state, BTreeMap::from([("seen".to_owned(), b"yes".to_vec())]));
}

#[test]
fn values_are_refused_or_brought_to_their_stored_form() {
    let string = |text: &str| StringArray::from(vec![text]);
    let binary = |bytes: &[u8]| BinaryArray::from(vec![bytes]);
    assert_fails(collect_value(Type::Text, "x", 1, string("a")), "none of its 1 rows");
    assert_fails(collect_value(Type::Text, "x", -1, string("a")), "none of its 1 rows");
    assert_fails(collect_value(Type::Bigint, "x", 0, string("a")), "as Utf8 instead of Int64");
    assert_fails(collect_value(Type::Json, "x", 0, string("{")), "is not JSON");
    assert_fails(collect_value(Type::Numeric, "x_wide", 0, binary(&[1; 33])), "neither 32 bytes");

    let text = collect_value(Type::Text, "x", 0, string("a\0")).unwrap();
    assert_eq!(text.arrays[0].as_string::<i32>().value(0), "a\u{10FE00}");
    let mut minus_five = [0; 33];
    (minus_five[0], minus_five[32]) = (0xff, 5);
    let number = collect_value(Type::Numeric, "x_wide", 0, binary(&minus_five)).unwrap();
    assert_eq!(number.arrays[0].as_primitive::<Decimal128Type>().value(0), -5);
    assert!(number.arrays[1].is_null(0));
}

#[test]
fn damaged_output_is_refused_or_sound() {
    let (layout, rows) = (layout(), logs(&[(1, 0)]));
    let declared = Layout { fields: layout.fields[PARAMETERS..].to_vec(), columns: Vec::new() };
    let intact = Input::new(&layout, Some(&rows)).unwrap().encode(1);
    assert_fails(collect(&declared, intact[..intact.len() - 9].to_vec()), "cut short");
    for at in 0..intact.len() {
        for byte in [0, 0x7f, 0xff] {
            let mut damaged = intact.clone();
            damaged[at] = byte;
            let Ok(output) = collect(&declared, damaged) else { continue };
            for array in &output.arrays {
                assert_eq!(array.len(), output.sources.len());
                array.to_data().validate_full().unwrap();
            }
        }
    }
}
