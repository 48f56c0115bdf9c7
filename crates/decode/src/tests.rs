use alloy_dyn_abi::{DynSolType, DynSolValue};
use alloy_primitives::{B256, I256, U256};
use nuthatch_nest::Param;
use serde_json::json;

use super::*;

fn event(types: &[DynSolType]) -> Event {
    let param = |ty: &DynSolType| Param { name: "p".into(), ty: ty.clone(), indexed: false, keys: None };
    Event { name: "E".into(), topic0: B256::ZERO, params: types.iter().map(param).collect() }
}

fn log(data: &[u8]) -> Log {
    Log { topic_count: 1, body: [&[0; 32], data].concat().into(), ..Log::default() }
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| U256::from(*word).to_be_bytes::<32>()).collect()
}

/// Decodes a tuple of one member, whose JSON shows the member whatever its type.
fn decode(ty: &DynSolType, data: &[u8]) -> Result<serde_json::Value, Misfit> {
    let wrapped = if ty.is_dynamic() { [&words(&[32]), data].concat() } else { data.to_vec() };
    let (log, mut decoded) = (log(&wrapped), Decoded::default());
    decoded.decode(&event(&[DynSolType::Tuple(vec![ty.clone()])]), &log)?;
    let Value::Text(json) = &decoded.values[0] else { panic!("a tuple is JSON") };
    Ok(serde_json::from_str::<serde_json::Value>(json).unwrap()[0].take())
}

fn random_type(rng: &mut fastrand::Rng, depth: u8) -> DynSolType {
    match rng.u8(..if depth == 0 { 6 } else { 9 }) {
        0 => DynSolType::Uint(8 * rng.usize(1..=32)),
        1 => DynSolType::Int(8 * rng.usize(1..=32)),
        2 => DynSolType::FixedBytes(rng.usize(1..=32)),
        3 => DynSolType::Bool,
        4 => DynSolType::Bytes,
        5 => DynSolType::String,
        6 => DynSolType::Array(Box::new(random_type(rng, depth - 1))),
        7 => DynSolType::FixedArray(Box::new(random_type(rng, depth - 1)), rng.usize(1..4)),
        _ => DynSolType::Tuple((0..rng.u8(1..4)).map(|_| random_type(rng, depth - 1)).collect()),
    }
}

fn random_value(rng: &mut fastrand::Rng, ty: &DynSolType) -> (DynSolValue, serde_json::Value) {
    let word: [u8; 32] = match rng.u8(..4) {
        0 => [0xff; 32],
        1 => I256::MIN.to_be_bytes(),
        _ => std::array::from_fn(|_| rng.u8(..)),
    };
    let length = rng.usize(..=32);
    let mut many = |types: Vec<&DynSolType>, wrap: fn(Vec<DynSolValue>) -> DynSolValue| {
        let (values, shown): (Vec<_>, Vec<_>) = types.into_iter().map(|ty| random_value(rng, ty)).unzip();
        (wrap(values), json!(shown))
    };
    match ty {
        DynSolType::Uint(bits) => {
            let value = U256::from_be_bytes(word) >> (256 - bits);
            (DynSolValue::Uint(value, *bits), json!(value.to_string()))
        }
        DynSolType::Int(bits) => {
            let value = I256::from_be_bytes(word).asr(256 - bits);
            (DynSolValue::Int(value, *bits), json!(value.to_string()))
        }
        DynSolType::FixedBytes(n) => {
            (DynSolValue::FixedBytes(word.into(), *n), json!(const_hex::encode_prefixed(&word[..*n])))
        }
        DynSolType::Bool => (DynSolValue::Bool(length < 16), json!(length < 16)),
        DynSolType::Bytes => {
            (DynSolValue::Bytes(word[..length].into()), json!(const_hex::encode_prefixed(&word[..length])))
        }
        DynSolType::String => (DynSolValue::String("é\"\n".repeat(length)), json!("é\"\n".repeat(length))),
        DynSolType::Array(item) => many(vec![item; length % 4], DynSolValue::Array),
        DynSolType::FixedArray(item, n) => many(vec![item; *n], DynSolValue::FixedArray),
        DynSolType::Tuple(members) => many(members.iter().collect(), DynSolValue::Tuple),
        _ => unreachable!(),
    }
}

#[test]
fn what_alloy_encodes_comes_back_and_damage_never_panics() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ty = random_type(&mut rng, 3);
        let (value, expected) = random_value(&mut rng, &ty);
        let mut data = DynSolValue::Tuple(vec![value]).abi_encode_params();
        assert_eq!(decode(&ty, &data), Ok(expected), "seed {seed}: {ty}");

        let word = 32 * rng.usize(..data.len() / 32);
        data[word + 32 - rng.usize(1..=9)..word + 32].fill(if rng.bool() { 0xff } else { rng.u8(..) });
        let _ = decode(&ty, &data);
        assert_eq!(decode(&ty, &data[..31]), Err(Misfit::Short), "seed {seed}: {ty}");
    }
}

#[test]
fn real_contracts_are_forgiven() {
    assert_eq!(decode(&DynSolType::Address, &[0x11; 40]), Ok(json!(format!("0x{}", "11".repeat(20)))));
    assert_eq!(decode(&DynSolType::Uint(8), &words(&[0x1ff])), Ok(json!("255")));
    assert_eq!(decode(&DynSolType::Int(24), &words(&[0xff_ffff])), Ok(json!("-1")));
    assert_eq!(decode(&DynSolType::String, &[&words(&[32, 3])[..], b"a\0c"].concat()), Ok(json!("a\u{10FE00}c")));
}

#[test]
fn lengths_and_offsets_cannot_inflate_a_log() {
    let nested: DynSolType = "uint256[][]".parse().unwrap();
    assert_eq!(decode(&nested, &words(&[32, u64::MAX >> 1])), Err(Misfit::Short));
    assert_eq!(decode(&DynSolType::Bytes, &words(&[32, u64::MAX])), Err(Misfit::Short));
    let shared = [vec![32, 100], vec![3200; 100], vec![100], vec![7; 100]].concat();
    assert_eq!(decode(&nested, &words(&shared)), Err(Misfit::Repetitive));
}

#[test]
fn handled_rows_take_their_places_from_the_inputs() {
    let toml = "[nest]\nchain = 'dev'\nchain_id = 1\n[[contracts]]\nalias = 'c'\nabi = 'a.json'\n\
        address = '0x00000000000000000000000000000000000000aa'\n[[handlers]]\nname = 'h'\ncomponent = 'a.json'\n\
        inputs = ['c__a', 'c__b']\ncolumns = [{ name = 'n', type = 'int32' }]";
    let files = [("nuthatch.toml", toml), ("a.json", r#"["event A(bool a)", "event B()"]"#)];
    let package = nuthatch_nest::Package::from_files(files.map(|(path, text)| (path.to_owned(), text.into()))).unwrap();
    let nest = nuthatch_nest::Nest::load(&package).unwrap();
    let mut builder = RowBuilder::new(&nest.tables[1].feed, 2);
    for block in [5, 7] {
        builder.push_event(&Log { block, ..log(&[]) }, Some(1), &Decoded::default());
    }
    let input = builder.finish();
    let handled = |sources: &[(usize, usize)]| {
        let values: arrow_array::ArrayRef = std::sync::Arc::new(arrow_array::Int32Array::new_null(3));
        let rows = derived::handled_rows(&nest.tables[2].feed.layout, &[None, input.as_ref()], sources, vec![values]);
        rows.map(|rows| rows.unwrap().blocks().to_vec())
    };
    assert_eq!(handled(&[(1, 0), (1, 0), (1, 1)]), Ok(vec![5, 5, 7]));
    assert!(handled(&[(1, 1), (1, 0), (1, 1)]).unwrap_err().contains("block order"));
    assert!(handled(&[(0, 0), (1, 0), (1, 1)]).unwrap_err().contains("does not exist"));
    assert!(handled(&[(1, 0)]).is_err());
}
