; Finds the addresses of the arrays of a dict or a list, where they are just as expected. See locator.py.
; Runs with the GIL held, and changes nothing but its output.

; key or null in a list, NumPy descriptor, DLPack dtype, item size, bytes spanned, rank, (size, stride) for each axis
%Expected = type { ptr, ptr, i64, i64, i64, i64, ptr }
; the size of an object's header, None, numpy.ndarray, two DLPack types and their exporter,
; the expectations and their count, the sorted (start, end) spans to keep out of and their count,
; torch's functions for a storage's size and a tensor's offset in it
%Setup = type { i64, ptr, ptr, ptr, ptr, ptr, ptr, i64, ptr, i64, ptr, ptr }
; PyArrayObject after its header: data, rank, shape, strides, base, descriptor
%NumPy = type { i64, i32, ptr, ptr, ptr, ptr }
; DLTensor: data, device type, device number, rank, dtype, shape, strides, byte offset
%DLTensor = type { i64, i32, i32, i32, i32, ptr, ptr, i64 }

declare ptr @PyDict_GetItem(ptr, ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare void @PyErr_Clear()
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

; `strides` count in bytes when `unit` is the item size, and in items when it is 1.
define internal i1 @has_layout(%Expected %wanted, i32 %rank32, ptr %shape, ptr %strides, i64 %unit) {
entry:
  %rank = extractvalue %Expected %wanted, 5
  %axes = extractvalue %Expected %wanted, 6
  %given_rank = sext i32 %rank32 to i64
  %same_rank = icmp eq i64 %given_rank, %rank
  br i1 %same_rank, label %next, label %no
next:
  %axis = phi i64 [ 0, %entry ], [ %following, %compare ]
  %finished = icmp eq i64 %axis, %rank
  br i1 %finished, label %yes, label %has_strides
has_strides:
  %lacks_strides = icmp eq ptr %strides, null
  br i1 %lacks_strides, label %no, label %compare
compare:
  %pair_at = getelementptr { i64, i64 }, ptr %axes, i64 %axis
  %pair = load { i64, i64 }, ptr %pair_at
  %size = extractvalue { i64, i64 } %pair, 0
  %step = extractvalue { i64, i64 } %pair, 1
  %stride = mul i64 %step, %unit
  %size_at = getelementptr i64, ptr %shape, i64 %axis
  %given_size = load i64, ptr %size_at
  %stride_at = getelementptr i64, ptr %strides, i64 %axis
  %given_stride = load i64, ptr %stride_at
  %same_size = icmp eq i64 %given_size, %size
  %same_stride = icmp eq i64 %given_stride, %stride
  %stride_unused = icmp eq i64 %size, 1
  %stride_fits = or i1 %same_stride, %stride_unused
  %fits = and i1 %same_size, %stride_fits
  %following = add i64 %axis, 1
  br i1 %fits, label %next, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; These two give the address, or 0 if the array is not as wanted.
define internal i64 @from_numpy(%Expected %wanted, ptr %fields) {
  %array = load %NumPy, ptr %fields
  %rank = extractvalue %NumPy %array, 1
  %shape = extractvalue %NumPy %array, 2
  %strides = extractvalue %NumPy %array, 3
  %item_size = extractvalue %Expected %wanted, 3
  %laid_out = call i1 @has_layout(%Expected %wanted, i32 %rank, ptr %shape, ptr %strides, i64 %item_size)
  %descriptor = extractvalue %NumPy %array, 5
  %wanted_descriptor = extractvalue %Expected %wanted, 1
  %typed = icmp eq ptr %descriptor, %wanted_descriptor
  %fits = and i1 %laid_out, %typed
  %data = extractvalue %NumPy %array, 0
  %address = select i1 %fits, i64 %data, i64 0
  ret i64 %address
}

define internal i64 @from_dlpack(%Expected %wanted, ptr %object, ptr %export) {
entry:
  %exported = alloca %DLTensor
  %status = call i32 %export(ptr %object, ptr %exported)
  %refused = icmp ne i32 %status, 0
  br i1 %refused, label %forget, label %compare
forget:
  call void @PyErr_Clear()
  ret i64 0
compare:
  %tensor = load %DLTensor, ptr %exported
  %rank = extractvalue %DLTensor %tensor, 3
  %shape = extractvalue %DLTensor %tensor, 5
  %strides = extractvalue %DLTensor %tensor, 6
  %laid_out = call i1 @has_layout(%Expected %wanted, i32 %rank, ptr %shape, ptr %strides, i64 1)
  %dtype32 = extractvalue %DLTensor %tensor, 4
  %dtype = zext i32 %dtype32 to i64
  ; The device's kind and number are in the high half of the expected word.
  %kind = extractvalue %DLTensor %tensor, 1
  %number = extractvalue %DLTensor %tensor, 2
  %number_bits = shl i32 %number, 8
  %device32 = or i32 %kind, %number_bits
  %device = zext i32 %device32 to i64
  %device_bits = shl i64 %device, 32
  %found = or i64 %dtype, %device_bits
  %expected = extractvalue %Expected %wanted, 2
  %usable = icmp eq i64 %found, %expected
  %fits = and i1 %laid_out, %usable
  %data = extractvalue %DLTensor %tensor, 0
  %offset = extractvalue %DLTensor %tensor, 7
  %first = add i64 %data, %offset
  %address = select i1 %fits, i64 %first, i64 0
  ret i64 %address
}

; A storage that was freed can return smaller at the same address, which DLPack does not tell.
define internal i1 @has_room(%Expected %wanted, ptr %handle, ptr %get_size, ptr %get_offset) {
  %size_at = alloca i64
  %offset_at = alloca i64
  store i64 -1, ptr %size_at
  store i64 0, ptr %offset_at
  call i32 %get_size(ptr %handle, ptr %size_at)
  call i32 %get_offset(ptr %handle, ptr %offset_at)
  %size = load i64, ptr %size_at
  %offset = load i64, ptr %offset_at
  %item_size = extractvalue %Expected %wanted, 3
  %bytes = extractvalue %Expected %wanted, 4
  %start = mul i64 %offset, %item_size
  %end = add i64 %start, %bytes
  %fits = icmp sle i64 %end, %size
  ret i1 %fits
}

; After a backward pass each tensor costs several cache misses in a row, so start them early:
; those of its TensorImpl, and of the StorageImpl in the third word of that. Only a hint.
define internal void @prefetch(%Setup %setup, ptr %list, i64 %index) {
entry:
  %count = extractvalue %Setup %setup, 7
  %is_inside = icmp slt i64 %index, %count
  br i1 %is_inside, label %classify, label %done
classify:
  %object = call ptr @PyList_GetItem(ptr %list, i64 %index)
  %header = extractvalue %Setup %setup, 0
  %fields = getelementptr i8, ptr %object, i64 %header
  %type_at = getelementptr ptr, ptr %fields, i64 -1
  %type = load ptr, ptr %type_at
  %first_type = extractvalue %Setup %setup, 3
  %second_type = extractvalue %Setup %setup, 4
  %is_first = icmp eq ptr %type, %first_type
  %is_second = icmp eq ptr %type, %second_type
  %is_tensor = or i1 %is_first, %is_second
  br i1 %is_tensor, label %fetch, label %done
fetch:
  %impl = load ptr, ptr %fields
  %second_line = getelementptr i8, ptr %impl, i64 64
  %third_line = getelementptr i8, ptr %impl, i64 128
  %storage_at = getelementptr ptr, ptr %impl, i64 2
  %storage = load ptr, ptr %storage_at
  %storage_end = getelementptr i8, ptr %storage, i64 64
  call void @llvm.prefetch.p0(ptr %second_line, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %third_line, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %storage, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %storage_end, i32 0, i32 3, i32 1)
  br label %done
done:
  ret void
}

; A binary search for a span that shares a byte with [start, end).
define internal i1 @overlaps(ptr %spans, i64 %count, i64 %start, i64 %end) {
entry:
  br label %search
search:
  %low = phi i64 [ 0, %entry ], [ %next_low, %narrow ]
  %high = phi i64 [ %count, %entry ], [ %next_high, %narrow ]
  %open = icmp slt i64 %low, %high
  br i1 %open, label %probe, label %no
probe:
  %sum = add i64 %low, %high
  %middle = lshr i64 %sum, 1
  %span_at = getelementptr { i64, i64 }, ptr %spans, i64 %middle
  %span = load { i64, i64 }, ptr %span_at
  %span_start = extractvalue { i64, i64 } %span, 0
  %span_end = extractvalue { i64, i64 } %span, 1
  %below = icmp sle i64 %span_end, %start
  %above = icmp sge i64 %span_start, %end
  %apart = or i1 %below, %above
  br i1 %apart, label %narrow, label %yes
narrow:
  %past_middle = add i64 %middle, 1
  %next_low = select i1 %below, i64 %past_middle, i64 %low
  %next_high = select i1 %below, i64 %high, i64 %middle
  br label %search
yes:
  ret i1 true
no:
  ret i1 false
}

; Writes an address or 0 for each expectation. Returns how many of the entries that settles
; (those found, and those that are None), plus 2^32 for each that was exported through DLPack.
define internal i64 @locate(ptr %setup_at, ptr %given, ptr %addresses) {
entry:
  %setup = load %Setup, ptr %setup_at
  %header = extractvalue %Setup %setup, 0
  %none = extractvalue %Setup %setup, 1
  %numpy_type = extractvalue %Setup %setup, 2
  %first_type = extractvalue %Setup %setup, 3
  %second_type = extractvalue %Setup %setup, 4
  %export = extractvalue %Setup %setup, 5
  %expectations = extractvalue %Setup %setup, 6
  %count = extractvalue %Setup %setup, 7
  %spans = extractvalue %Setup %setup, 8
  %span_count = extractvalue %Setup %setup, 9
  %get_size = extractvalue %Setup %setup, 10
  %get_offset = extractvalue %Setup %setup, 11
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %following, %record ]
  %settled = phi i64 [ 0, %entry ], [ %now_settled, %record ]
  %finished = icmp eq i64 %index, %count
  br i1 %finished, label %done, label %look_up
look_up:
  %wanted_at = getelementptr %Expected, ptr %expectations, i64 %index
  %wanted = load %Expected, ptr %wanted_at
  %name = extractvalue %Expected %wanted, 0
  %is_listed = icmp eq ptr %name, null
  br i1 %is_listed, label %by_position, label %by_key
by_position:
  %ahead = add i64 %index, 4
  call void @prefetch(%Setup %setup, ptr %given, i64 %ahead)
  %item = call ptr @PyList_GetItem(ptr %given, i64 %index)
  br label %looked_up
by_key:
  %value = call ptr @PyDict_GetItem(ptr %given, ptr %name)
  br label %looked_up
looked_up:
  %object = phi ptr [ %item, %by_position ], [ %value, %by_key ]
  %absent = icmp eq ptr %object, null
  br i1 %absent, label %record, label %classify
classify:
  %fields = getelementptr i8, ptr %object, i64 %header
  %type_at = getelementptr ptr, ptr %fields, i64 -1
  %type = load ptr, ptr %type_at
  %is_numpy = icmp eq ptr %type, %numpy_type
  br i1 %is_numpy, label %numpy, label %other
numpy:
  %numpy_address = call i64 @from_numpy(%Expected %wanted, ptr %fields)
  br label %check
other:
  %is_none = icmp eq ptr %object, %none
  %none_settles = zext i1 %is_none to i64
  %is_first = icmp eq ptr %type, %first_type
  %is_second = icmp eq ptr %type, %second_type
  %is_dlpack = or i1 %is_first, %is_second
  br i1 %is_dlpack, label %dlpack, label %record
dlpack:
  %exported = call i64 @from_dlpack(%Expected %wanted, ptr %object, ptr %export)
  %is_unlike = icmp eq i64 %exported, 0
  br i1 %is_unlike, label %check, label %storage
storage:
  %is_backed = call i1 @has_room(%Expected %wanted, ptr %fields, ptr %get_size, ptr %get_offset)
  %backed = select i1 %is_backed, i64 %exported, i64 0
  br label %check
check:
  %candidate = phi i64 [ %numpy_address, %numpy ], [ 0, %dlpack ], [ %backed, %storage ]
  %weight = phi i64 [ 1, %numpy ], [ 0, %dlpack ], [ 4294967297, %storage ]
  %bytes = extractvalue %Expected %wanted, 4
  %end = add i64 %candidate, %bytes
  %forbidden = call i1 @overlaps(ptr %spans, i64 %span_count, i64 %candidate, i64 %end)
  %accepted = select i1 %forbidden, i64 0, i64 %candidate
  %is_found = icmp ne i64 %accepted, 0
  %found_settles = select i1 %is_found, i64 %weight, i64 0
  br label %record
record:
  %address = phi i64 [ 0, %looked_up ], [ 0, %other ], [ %accepted, %check ]
  %settles = phi i64 [ 0, %looked_up ], [ %none_settles, %other ], [ %found_settles, %check ]
  %address_at = getelementptr i64, ptr %addresses, i64 %index
  store i64 %address, ptr %address_at
  %now_settled = add i64 %settled, %settles
  %following = add i64 %index, 1
  br label %next
done:
  ret i64 %settled
}

; entry_points(address): writes there the address of locate.
define i32 @__tvm_ffi_entry_points(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %value_at = getelementptr i64, ptr %arguments, i64 1
  %out = load ptr, ptr %value_at
  store ptr @locate, ptr %out
  ret i32 0
}
