//! The smallest handlers, as WebAssembly text. Each ends by returning its inputs, so its declared
//! columns can be any of theirs.

pub fn pass_through() -> Vec<u8> {
    running("")
}

pub fn trap() -> Vec<u8> {
    running("unreachable")
}

pub fn endless_loop() -> Vec<u8> {
    running("(loop (br 0))")
}

pub fn memory_hog() -> Vec<u8> {
    running("(loop (drop (memory.grow (i32.const 1024))) (br 0))")
}

/// Needs the `http` capability, though it sends nothing.
pub fn imports_http() -> Vec<u8> {
    let import = r#"(import "wasi:http/types@0.2.0" (instance (export "fields" (type (sub resource)))))"#;
    component(import, "(core instance $host)", "", "")
}

/// Needs the `key_value` capability, and sets `seen` to `yes`.
pub fn remembers() -> Vec<u8> {
    component(
        r#"(import "nuthatch:handler/key-value@0.1.0" (instance $state
             (export "set" (func (param "key" string) (param "value" (list u8)) (result (result (error string)))))))"#,
        r#"(core func $set (canon lower (func $state "set") (memory $memory) (realloc $realloc)))
           (core instance $host (export "set" (func $set)))"#,
        r#"(import "host" "set" (func $set (param i32 i32 i32 i32 i32))) (data (i32.const 32) "seenyes")"#,
        "(call $set (i32.const 32) (i32.const 4) (i32.const 36) (i32.const 3) (i32.const 16))",
    )
}

/// A pure handler that first runs `code`, to which bytes 12 to 63 of the memory belong.
pub fn running(code: &str) -> Vec<u8> {
    component("", "(core instance $host)", "", code)
}

fn component(imports: &str, host: &str, declarations: &str, code: &str) -> Vec<u8> {
    let text = format!(
        r#"(component {imports}
          (core module $heap
            (memory (export "memory") 1)
            (global $end (mut i32) (i32.const 64))
            (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
              (global.get $end)
              (global.set $end
                (i32.and (i32.add (i32.add (global.get $end) (local.get $size)) (i32.const 7)) (i32.const -8)))
              (if (i32.ge_u (i32.shr_u (global.get $end) (i32.const 16)) (memory.size))
                (then (drop (memory.grow (i32.add (i32.shr_u (local.get $size) (i32.const 16)) (i32.const 1))))))))
          (core instance $heap (instantiate $heap))
          (alias core export $heap "memory" (core memory $memory))
          (alias core export $heap "realloc" (core func $realloc))
          {host}
          (core module $main
            (import "heap" "memory" (memory 1))
            {declarations}
            (func $handle (export "handle") (param $inputs i32) (param $count i32) (result i32)
              {code}
              ;; The result lies at 0: a zero for `ok`, then the list.
              (i32.store (i32.const 4) (local.get $inputs))
              (i32.store (i32.const 8) (local.get $count))
              (i32.const 0)))
          (core instance $main (instantiate $main (with "heap" (instance $heap)) (with "host" (instance $host))))
          (alias core export $main "handle" (core func $handle))
          (func (export "handle") (param "inputs" (list (list u8))) (result (result (list (list u8)) (error string)))
            (canon lift (core func $handle) (memory $memory) (realloc $realloc))))"#
    );
    wat::parse_str(text).expect("the text is a component")
}
