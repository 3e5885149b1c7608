// A device whose memory is the host's. Its tensors have real values, and torch refuses to mix them with the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

using at::Tensor;
using std::optional;

namespace {

const c10::Device DEVICE(c10::DeviceType::PrivateUse1, 0);
constexpr c10::DispatchKeySet KEY(c10::DispatchKey::PrivateUse1);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* memory = size ? std::memset(malloc(size), 0xff, size) : nullptr;  // NaN, until it is written
    return {memory, memory, &free, DEVICE};
  }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
} allocator;

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {}, tensor.options().device(at::kCPU));
}

// A non_blocking copy to the host lands as late as CUDA allows: when somebody waits for it.
std::vector<std::pair<Tensor, Tensor>> late_copies;
int64_t landed = 0;
std::mutex lock;

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  std::lock_guard<std::mutex> guard(lock);
  if (non_blocking && target.is_cpu()) {
    late_copies.emplace_back(target, on_host(source));
  } else if (target.numel()) {
    on_host(target).copy_(on_host(source));
  }
  return target;
}

void land(int64_t count) {
  std::lock_guard<std::mutex> guard(lock);
  for (; landed < count; landed++) late_copies[landed].first.copy_(late_copies[landed].second);
}

Tensor empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device>,
             optional<bool>, optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEY, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEY, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    auto fresh = at::detail::empty_generic(sizes, &allocator, KEY, tensor.scalar_type(), std::nullopt);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides(), 0);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  strides.empty() ? inner->set_sizes_contiguous(sizes) : inner->set_sizes_and_strides(sizes, strides);
  return tensor;
}

void on_the_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) { at::native::cpu_fallback(operation, stack); }

}  // namespace

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator);

TORCH_LIBRARY(second_device, library) {
  library.def("on_host(Tensor tensor) -> Tensor", on_host);
  library.def("queued() -> int", []() { return (int64_t)late_copies.size(); });
  library.def("land(int count) -> ()", land);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", [](const Tensor& source, const Tensor& target) {
    return copy_from(source, resize(target, source.sizes(), std::nullopt), false);
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()); }
