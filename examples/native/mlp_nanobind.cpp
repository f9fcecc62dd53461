#include <float_array/nanobind.hpp>

#include "mlp.hpp"

namespace nb = nanobind;

NB_MODULE(mlp_nanobind, module) {
    nb::class_<Mlp>(module, "Mlp")
        .def(nb::init<fa::WeightMap>(), nb::arg("weights"))
        .def("predict", &Mlp::predict, nb::arg("inputs"))
        .def("train", &Mlp::train, nb::arg("inputs"))
        .def("export_weights", &Mlp::export_weights)
        .def("import_weights", &Mlp::import_weights, nb::arg("weights"))
        .def("set_learning_rate", &Mlp::set_learning_rate, nb::arg("rate"));
}
