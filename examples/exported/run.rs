//! What run.c does, from Rust, with no crate.
//!
//!     oarlock export examples/upscaler -o model
//!     rustc --edition 2021 examples/exported/run.rs -L model -C link-arg=-Wl,-rpath,model
//!     ./run model/model.weights input.bin output.bin 1 3 64 64

use std::error::Error;
use std::ffi::{c_char, c_void, CStr, CString};
use std::{env, fs, mem, ptr, slice};

const FLOAT32: i64 = 1;
type Message = [c_char; 1024];

#[repr(C)]
struct Tensor {
    dtype: i64,
    rank: i64,
    shape: *const i64,
    data: *const c_void,
    size_bytes: i64,
}

#[link(name = "model")]
extern "C" {
    fn model_open(weights: *const c_char, threads: i64, model: *mut *mut c_void, error: *mut Message) -> i32;
    fn model_run(
        model: *mut c_void,
        inputs: *const Tensor,
        input_count: i64,
        outputs: *mut *const Tensor,
        error: *mut Message,
    ) -> i32;
    fn model_free(outputs: *const Tensor);
    fn model_close(model: *mut c_void);
}

fn checked(call: impl FnOnce(*mut Message) -> i32) -> Result<(), String> {
    let mut message: Message = [0; 1024];
    match call(&mut message) {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(message.as_ptr()) }.to_string_lossy().into_owned()),
    }
}

struct Model(*mut c_void);

impl Model {
    fn open(weights: &str) -> Result<Model, Box<dyn Error>> {
        let (path, mut model) = (CString::new(weights)?, ptr::null_mut());
        checked(|error| unsafe { model_open(path.as_ptr(), 0, &mut model, error) })?;
        Ok(Model(model))
    }

    /// The shape and the bytes of the first output.
    fn run(&self, shape: &[i64], values: &[f32]) -> Result<(Vec<i64>, Vec<u8>), String> {
        let input = Tensor {
            dtype: FLOAT32,
            rank: shape.len() as i64,
            shape: shape.as_ptr(),
            data: values.as_ptr().cast(),
            size_bytes: mem::size_of_val(values) as i64,
        };
        let mut outputs = ptr::null();
        checked(|error| unsafe { model_run(self.0, &input, 1, &mut outputs, error) })?;
        unsafe {
            let first = &*outputs;
            let shape = slice::from_raw_parts(first.shape, first.rank as usize).to_vec();
            let bytes = slice::from_raw_parts(first.data.cast(), first.size_bytes as usize).to_vec();
            model_free(outputs);
            Ok((shape, bytes))
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        unsafe { model_close(self.0) }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().collect();
    let [_, weights, input, output, lengths @ ..] = arguments.as_slice() else {
        return Err("usage: run WEIGHTS INPUT OUTPUT LENGTH...".into());
    };
    let shape = lengths.iter().map(|n| n.parse()).collect::<Result<Vec<i64>, _>>()?;
    let bytes = fs::read(input)?;
    let values: Vec<f32> = bytes.chunks_exact(4).map(|b| f32::from_ne_bytes([b[0], b[1], b[2], b[3]])).collect();

    let (shape, bytes) = Model::open(weights)?.run(&shape, &values)?;
    println!("{shape:?}");
    Ok(fs::write(output, bytes)?)
}
