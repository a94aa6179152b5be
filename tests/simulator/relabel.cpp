// Gives host memory the label of an accelerator, which Python cannot do for a plain tensor.
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

template <c10::DeviceType Type>
struct OneCardGuard : c10::impl::NoOpDeviceGuardImpl<Type> {
  c10::Device getDevice() const override { return {Type, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return {Type, 0}; }
};
C10_REGISTER_GUARD_IMPL(HPU, OneCardGuard<c10::DeviceType::HPU>);
C10_REGISTER_GUARD_IMPL(PrivateUse1, OneCardGuard<c10::DeviceType::PrivateUse1>);

struct NpuHooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

// Make `target` a view of `source`'s memory, on the device that `target` already names.
void alias(c10::TensorImpl* target, const at::Tensor& source, c10::Device device) {
  auto* owner = new c10::Storage(source.storage());
  auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr memory(owner->mutable_data(), owner, release, device);
  target->set_storage_keep_dtype(
      c10::Storage({}, owner->nbytes(), std::move(memory), c10::GetCPUAllocator(), true));
  target->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

at::Tensor relabel(const at::Tensor& source, c10::Device device) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, c10::kStrided, device));
  auto result = at::detail::make_tensor<c10::TensorImpl>(keys, source.dtype(), device);
  alias(result.unsafeGetTensorImpl(), source, device);
  return result;
}

void adopt(const at::Tensor& target, const at::Tensor& source) {
  alias(target.unsafeGetTensorImpl(), source, target.device());
}

void register_npu_hooks() { at::RegisterPrivateUse1HooksInterface(new NpuHooks()); }

}  // namespace

TORCH_LIBRARY(simulator, m) {
  m.def("relabel", &relabel);
  m.def("adopt", &adopt);
  m.def("register_npu_hooks", &register_npu_hooks);
}
